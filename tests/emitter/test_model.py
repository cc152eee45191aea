"""The model as a user meets it: names, types, signatures, weights, metadata and the file itself."""

import collections
import dataclasses
import json
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from jaxlib.mlir.dialects import stablehlo
from safetensors.numpy import save_file

from jax2tflite import emitter
from jax2tflite.emitter import lowering
from jax2tflite.emitter.lowering.registry import RULES
from jax2tflite.emitter.tflite import model_file
from jax2tflite.schemas.limits import Limits
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import InvalidArtifact, InvalidOption, InvalidWeights, LimitExceeded, Unsupported
from tests.support import BACKENDS, Model, assert_matches, check, convert, export, rand

both = pytest.mark.parametrize("backend", BACKENDS)
State = collections.namedtuple("State", "position speed")
jax.export.register_namedtuple_serialization(State, serialized_name="tests.State")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="model.jaxexport"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save


def names(model):
    (signature,) = model.unpacked.signatureDefs
    return [[each.name.decode() for each in side] for side in (signature.inputs, signature.outputs)]


def metadata(model):
    return {each.name.decode(): model.unpacked.buffers[each.buffer].data.tobytes() for each in model.unpacked.metadata}


@both
def test_inputs_and_outputs_have_the_users_names_and_order(backend):
    def function(batch, state, unused, batch_left):
        return {"pooled": batch["left"] + batch_left, "next": State(state.position + state.speed, state.speed)}

    x = rand(2)
    model = check(function, {"left": x, "spare/~": x}, State(x + 1, x + 2), x, x + 3, shapes="n", backend=backend)
    inputs = ["batch_left_0", "batch_spare_", "state_position", "state_speed", "unused", "batch_left_5"]
    assert names(model) == [inputs, ["next_position", "next_speed", "pooled"]]


def test_keyword_arguments_and_unnamed_results():
    artifact = jax.export.export(jax.jit(lambda x, y, *, scale: (x * scale, x)))(rand(2), 1, scale=rand(2)).serialize()
    assert names(convert(artifact)) == [["x", "input_1", "scale"], ["output_0", "output_1"]]


@both
def test_symbolic_sizes_start_small_and_allowed(backend):
    artifact = export(
        lambda x: x.reshape(-1, 4)[2:], rand(20), shapes=("4*n",), constraints=["n >= 5", "mod(n, 3) == 0"]
    )
    interpreter = Interpreter(model_content=convert(artifact, backend=backend).content)
    interpreter.allocate_tensors()
    (detail,) = interpreter.get_input_details()
    assert (list(detail["shape"]), list(detail["shape_signature"])) == ([24], [-1])


def test_dims_pins_sizes(saved):
    path = saved(export(lambda x: jnp.tile(x, 2), rand(3, 4), shapes=("b, t",), constraints=["t >= 4"]))
    assert emitter.inspect(path, Options(dims="t=5")).outputs[0].shape == ["b", 10]
    with pytest.raises(InvalidOption, match="t >= 4"):
        emitter.inspect(path, Options(dims="b=1,t=3"))
    with pytest.raises(InvalidOption, match="pins q, but the symbolic dimensions are: b, t"):
        emitter.inspect(path, Options(dims="q=1"))


@both
def test_the_file_is_reproducible_aligned_and_says_where_it_came_from(backend):
    w = rand(200, 101)
    artifact = export(lambda x: jax.nn.gelu(x @ w), rand(1, 200))
    model = convert(artifact, backend=backend, metadata='{"labels": "chat,crème"}')
    assert (
        model.content
        == convert(artifact, backend=backend, metadata='{"labels": "chat,crème"}', parity="report").content
    )
    assert model.content.index(w.T.tobytes()) % 16 == 0
    entries = metadata(model)
    assert entries["min_runtime_version"] == b"2.9.0".ljust(16, b"\0")
    assert entries["labels"].decode() == "chat,crème"
    provenance = json.loads(entries["jax2tflite"])
    assert list(provenance["artifacts"]) == ["serving_default"]
    assert (provenance["options"]["backend"], provenance["versions"]["jax"]) == (backend, jax.__version__)


@both
def test_the_bytes_depend_on_the_function_and_its_weights_and_not_on_their_files(backend, tmp_path):
    def converted(path, blank_lines, save, scale=1, constant=1):
        source = (
            "\n" * blank_lines
            + "def f(params, x): return jax.lax.scan(lambda c, y: (c + y @ table, c), params['b'], x)"
        )
        exec(compile(source, path, "exec"), scope := {"jax": jax, "table": constant * rand(80, 80)})
        params = {"b": scale * rand(80)}
        model = convert(export(scope["f"], params, rand(3, 80)), weights=save(params), backend=backend)
        return model.content, json.loads(metadata(model)["jax2tflite"])

    def as_npz(params):
        np.savez(path := tmp_path / "w.npz", **params)
        return path

    def as_safetensors(params):
        safetensors.numpy.save_file(params, path := tmp_path / "w.safetensors", {"saved": "on Monday"})
        return path

    content, record = converted("/ci/build-17/export.py", 0, as_npz)
    assert converted("/home/someone/else/model.py", 300, as_safetensors)[0] == content
    assert converted("a.py", 0, as_npz, scale=2)[1]["weights"] != record["weights"]
    assert converted("a.py", 0, as_npz, constant=2)[1]["artifacts"] != record["artifacts"]


@pytest.mark.parametrize("given", ["labels=a", '{"a": 1}', '{"min_runtime_version": "1"}'])
def test_bad_metadata_is_refused(given):
    with pytest.raises(InvalidOption, match=r"JSON object of strings|reserved"):
        Options.parse({"metadata": given})


@both
def test_buffers_follow_the_flatbuffer_when_it_cannot_hold_them(backend, monkeypatch):
    monkeypatch.setattr(model_file, "LARGEST_FLATBUFFER", 50_000)
    w = rand(200, 100)
    model = check(lambda x: x @ w, rand(1, 200), backend=backend)
    stored = schema.Model.GetRootAs(model.content)
    assert max(stored.Buffers(i).Size() for i in range(stored.BuffersLength())) == w.nbytes
    assert "buffer_location" in metadata(model)


def test_a_static_program_converts_directly_without_loading_jax_or_tensorflow(saved, tmp_path):
    script = (
        "import sys, emitter, pathlib, schemas.options as o;"
        "emitter.convert(*map(pathlib.Path, sys.argv[1:]), o.Options(backend='direct', parity='off'));"
        "print({'tensorflow', 'jax'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, saved(export(jnp.sin, rand(2))), tmp_path / "out"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "set()\n"


PARAMS = {"dense": {"kernel": rand(150, 120) / 12, "bias": rand(120)}, "unused": rand(2)}


def apply(params, x):
    return jax.nn.relu(x @ params["dense"]["kernel"] + params["dense"]["bias"])


@both
@pytest.mark.parametrize(("prefix", "joint", "suffix"), [("", "/", "npz"), ("params.", ".", "safetensors")])
def test_weights_give_the_model_that_closing_over_them_gives(backend, prefix, joint, suffix, tmp_path):
    arrays = {f"{prefix}dense{joint}{name}": x for name, x in PARAMS["dense"].items()} | {"step": np.array([7])}
    path = tmp_path / f"weights.{suffix}"
    save_file(arrays, path) if suffix == "safetensors" else np.savez_compressed(path, **arrays)
    x = rand(2, 150)
    model = convert(export(apply, PARAMS, x), weights=path, backend=backend)
    assert (names(model)[0], model.ops) == (["x"], ["FULLY_CONNECTED"])
    assert_matches(model(x), apply(PARAMS, x))


def test_weights_in_another_float_type_and_order(tmp_path):
    kernel, bias = PARAMS["dense"]["kernel"].astype(ml_dtypes.bfloat16), PARAMS["dense"]["bias"].astype(np.float64)
    np.savez(tmp_path / "w.npz", **{"dense/kernel": np.asfortranarray(kernel), "dense/bias": bias})
    x = rand(2, 150)
    model = convert(export(apply, PARAMS, x), weights=tmp_path / "w.npz")
    assert_matches(model(x), apply({"dense": {"kernel": kernel.astype("f"), "bias": bias.astype("f")}}, x))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (
            {"dense/kernel": rand(120, 150), "dense/b": rand(120)},
            r"params/dense/bias is missing.*\[120, 150\].*dense/b\.",
        ),
        ({"encoder/w": rand(2)}, "No key.*encoder/w.*params/dense/kernel"),
        ({"dense/kernel": np.array([{}])}, "Pickles are never loaded"),
    ],
)
def test_weights_that_do_not_fit_are_listed(arrays, message, tmp_path):
    np.savez(tmp_path / "w.npz", **arrays)
    with pytest.raises(InvalidWeights, match=message):
        convert(export(apply, PARAMS, rand(2, 150)), weights=tmp_path / "w.npz")


@both
def test_signatures_share_their_weights_even_where_one_would_fold_them(backend, saved, tmp_path):
    w, x = rand(200, 150), rand(2, 200)
    functions = {"plain": lambda x: x @ w, "scaled": lambda x: x @ w * 3}
    paths = {name: saved(export(function, x), name) for name, function in functions.items()}
    report = emitter.convert(paths, tmp_path / "out", Options(backend=backend))
    assert (report.verdict, {each.signature for each in report.checks}) == ("pass", set(functions))
    assert (tmp_path / "out").stat().st_size < 1.05 * w.nbytes


@both
def test_the_gradient_is_a_signature(backend, saved, tmp_path):
    w, x, ids = rand(200, 150) / 14, rand(2, 200), np.int32([3, 1])

    def function(x, ids):
        return {"score": jnp.tanh(x @ w)[jnp.arange(2), ids].sum()}

    path = saved(export(function, x, ids, vjp_order=1))
    report = emitter.convert(path, tmp_path / "out", Options(backend=backend, gradient=True))
    assert (report.verdict, {each.signature for each in report.checks}) == ("pass", {"serving_default", "gradient"})
    model = Model((tmp_path / "out").read_bytes())
    runner = Interpreter(model_content=model.content).get_signature_runner("gradient")
    got = runner(x=x, ids=ids, score_cotangent=np.array(1, np.float32))
    assert list(got) == ["x_gradient"]
    assert_matches([got["x_gradient"]], jax.grad(lambda x: function(x, ids)["score"])(x))
    assert len(model.content) < 1.1 * w.nbytes
    with pytest.raises(InvalidOption, match="vjp_order=1"):
        convert(export(function, x, ids), gradient=True)


@pytest.mark.parametrize("platforms", [("tpu",), ("cuda",), ("tpu", "cpu", "cuda")])
def test_exports_for_other_platforms(platforms):
    def function(key, x):
        return jnp.cumsum(x) + jax.random.uniform(key, x.shape), jax.lax.cummax(x, reverse=True)

    check(function, jax.random.key(1), rand(5), platforms=platforms)


def test_every_obstacle_is_listed_with_its_line(saved):
    def function(x):
        values = jax.lax.rng_uniform(0.0, 1.0, x.shape)
        return jax.ffi.ffi_call("my_callback", x)(x) + values

    disabled = [jax.export.DisabledSafetyCheck.custom_call("my_callback")]
    artifact = jax.export.export(jax.jit(function), disabled_checks=disabled)(rand(2, 2)).serialize()
    first = function.__code__.co_firstlineno
    obstacles = emitter.inspect(saved(artifact)).obstacles
    assert [(each.op, each.source.line - first) for each in obstacles] == [("rng", 1), ("my_callback", 2)]
    with pytest.raises(Unsupported, match=r"(?s)jax.random.*host callback"):
        convert(artifact)


@pytest.mark.parametrize(
    ("limits", "message"),
    [({"ops": 2}, "over 2 ops"), ({"nesting": 1}, "nest deeper"), ({"tensor_bytes": 99}, "99 bytes")],
)
def test_limits(limits, message, saved):
    path = saved(
        export(lambda x: jax.lax.fori_loop(0, 99, lambda _, v: jnp.clip(jnp.outer(v, v)[0], 0, 1), x), rand(9))
    )
    with pytest.raises(LimitExceeded, match=message):
        emitter.inspect(path, limits=Limits(**limits))


def test_calls_are_counted_before_they_are_inlined(saved, monkeypatch):
    """Each of 40 functions calls the next twice."""
    module = ["func.func private @f0(%x: T) -> T { %y = stablehlo.sine %x : T  return %y : T }"]
    for i in range(1, 41):
        name = f"private @f{i}" if i < 40 else "public @main"
        calls = " ".join(f"%{new} = call @f{i - 1}(%{old}) : (T) -> T" for old, new in ("xy", "yz"))
        module.append(f"func.func {name}(%x: T) -> T {{ {calls} return %z : T }}")
    code = stablehlo.serialize_portable_artifact_str("\n".join(module).replace("T", "tensor<3xf32>"), "1.0.0")
    exported = dataclasses.replace(jax.export.export(jax.jit(jnp.sin))(rand(3)), mlir_module_serialized=code)
    monkeypatch.delitem(RULES, "sine")
    monkeypatch.setattr(lowering, "why_not", lambda _: pytest.fail("an op was lowered"))
    with pytest.raises(LimitExceeded, match="over 1000000 ops"):
        emitter.inspect(saved(exported.serialize()))


def test_the_arithmetic_of_a_size_is_imported_once(saved):
    def divisions(layers):
        def network(x):
            for _ in range(layers):
                x = x + jnp.arange(x.shape[0] // 2 + 1).sum()
            return x

        return emitter.inspect(saved(export(network, rand(5), shapes=["n"]))).ops["remainder"]

    assert divisions(10) == divisions(1)


MISTAKES = {
    "empty": lambda good: b"",
    "truncated or corrupted": lambda good: good[: len(good) // 2],
    "curl --data-binary": lambda good: good.replace(b"\n", b"").replace(b"\r", b""),
    "StableHLO text": lambda good: jax.export.deserialize(bytearray(good)).mlir_module().encode(),
    "bare StableHLO bytecode": lambda good: jax.export.deserialize(bytearray(good)).mlir_module_serialized,
    "already a .tflite": lambda good: convert(good).content,
    "pickle": pickle.dumps,
    "git lfs pull": lambda good: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "not a jax.export artifact": lambda good: b"hello\n" * 20,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_what_is_not_an_artifact_is_named(message):
    w = rand(40, 40)
    with pytest.raises(InvalidArtifact, match=message):
        convert(MISTAKES[message](export(lambda x: x @ w, rand(40))))


def test_an_exception_in_a_lowering_names_its_op_and_line(tmp_path, monkeypatch):
    def broken(*_):
        raise KeyError(7)

    monkeypatch.setattr(type(RULES["tanh"]), "__call__", broken)
    (path := tmp_path / "a").write_bytes(export(lambda x: jax.jit(jnp.tanh)(x), rand(3)))
    with pytest.raises(KeyError) as raised:
        emitter.inspect(path)
    assert [note.partition(".py:")[0] for note in raised.value.__notes__] == [
        f"KeyError(7), on tanh at {__file__[:-3]}"
    ]
