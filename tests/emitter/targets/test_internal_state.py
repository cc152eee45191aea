"""state=internal: which ports become variables, and that the file steps and resets as JAX does in each runtime."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from jax2tflite import emitter
from jax2tflite.emitter.runtimes import OLD_RUNTIME
from jax2tflite.emitter.tflite import variables
from jax2tflite.reports.snippets import name_files
from jax2tflite.schemas import InvalidOption, InvalidWeights, Options
from tests.emitter.quantize.models import decibels, weight
from tests.service.harness import needs
from tests.support import rand

FRAME, H = rand(1, 8), np.zeros((1, 8), np.float32)

# It shares no code with the parity check, and runs under the old runtime's Python too.
PLAYER = """
import importlib, sys
import numpy as np
package, path, frames = sys.argv[1], sys.argv[2], np.load(sys.argv[3])
if package == "tflite_micro":
    model = importlib.import_module(package).runtime.Interpreter.from_file(path, arena_size=int(sys.argv[4]))
    reset = model.reset
    def step(x):
        model.set_input(x, 0)
        model.invoke()
        return model.get_output(0)
else:
    model = importlib.import_module(package + ".interpreter").Interpreter(path)
    run, reset = model.get_signature_runner("serving_default"), model.get_signature_runner("reset")
    (name,) = run.get_input_details()
    step = lambda x: next(iter(run(**{name: x}).values()))
first = [step(x) for x in frames]
reset()
np.save(sys.argv[3] + ".out.npy", first + [step(x) for x in frames[:50]])
"""


def converted(folder, functions, samples=None, initial=None, **options):
    """`functions` is a jitted function with its examples, or a dict of such by signature."""
    paths = {}
    for name, (function, *args) in (
        functions if isinstance(functions, dict) else {"serving_default": functions}
    ).items():
        paths[name] = folder / f"{name}.jaxexport"
        paths[name].write_bytes(jax.export.export(function)(*args).serialize())
    given = {}
    if samples is not None:
        np.savez(folder / "samples.npz", samples)
        given["samples"] = [folder / "samples.npz"]
    if initial:
        np.savez(folder / "weights.npz", **{f"initial_state/{name}": x for name, x in initial.items()})
        given["weights"] = folder / "weights.npz"
    options = Options(**{"backend": "direct", "state": "internal", **options})
    return folder / "model.tflite", emitter.convert(paths, folder / "model.tflite", options, **given)


def spotter(frame, state):
    """A convolution over the last frames, and a recurrent layer."""
    window = jnp.concatenate([state["window"], frame[:, None]], 1)
    features = jax.nn.relu(window.reshape(1, -1) @ weight(32, 16))
    hidden = jnp.tanh(features @ weight(16, 16) + state["hidden"] @ weight(16, 16, seed=1) / 2)
    return hidden @ weight(16, 4), {"window": window[:, 1:], "hidden": hidden}


SPOTTER = {"window": np.zeros((1, 3, 8), np.float32), "hidden": np.tanh(rand(1, 16))}
FRAMES = rand(1000, 1, 8)


def the_spotter(folder, **options):
    function = jax.jit(spotter, donate_argnames="state")
    path, report = converted(
        folder, (function, FRAME, SPOTTER), FRAMES[:64], {"state/hidden": SPOTTER["hidden"]}, **options
    )
    _, wanted = jax.lax.scan(lambda state, x: spotter(x, state)[::-1], SPOTTER, FRAMES)
    return path, report, np.asarray(wanted)


def the_keras_gru(folder, **options):
    import keras

    import jax2tflite

    keras.utils.set_random_seed(0)
    gru, head = keras.layers.GRU(16, stateful=True), keras.layers.Dense(4)
    network = keras.Sequential([keras.Input(batch_shape=(1, 8)), keras.layers.Reshape((1, 8)), gru, head])
    model = jax2tflite.convert(network, samples=list(FRAMES[:64]), **options)
    whole = keras.layers.GRU(16, return_sequences=True)
    whole.build((1, None, 8))
    whole.set_weights(gru.get_weights())
    return model.save(folder / "model.tflite"), model.report, np.asarray(head(whole(FRAMES[None, :, 0])[0][:, None]))


@pytest.mark.parametrize("backend", ["direct", "tf"])
@pytest.mark.parametrize("quantize", ["none", "int8"])
@pytest.mark.parametrize("target", ["portable", "micro"])
@pytest.mark.parametrize("make", [the_spotter, the_keras_gru])
def test_a_thousand_calls_and_a_reset(make, target, quantize, backend, tmp_path):
    needs(os.environ.get(OLD_RUNTIME), f"tflite-runtime 2.14: set {OLD_RUNTIME}")
    path, report, wanted = make(tmp_path, target=target, quantize=quantize, backend=backend)
    assert report.verdict == "pass", report.summary
    assert {x.runtime for x in report.checks if "reset" in x.sample and x.status == "pass"} == set(report.runtimes)
    assert all(x.dtype.startswith("int") == (quantize == "int8") for x in report.state)
    np.save(frames := tmp_path / "frames.npy", FRAMES)
    pythons = {"ai_edge_litert": sys.executable, "tflite_runtime": os.environ[OLD_RUNTIME]}
    for package, python in ({"tflite_micro": sys.executable} if target == "micro" else pythons).items():
        arena = str(report.micro and report.micro.arena_bytes)
        subprocess.run([python, "-c", PLAYER, package, path, frames, arena], check=True, cwd=tmp_path)
        got = np.load(f"{frames}.out.npy")
        np.testing.assert_array_equal(got[1000:], got[:50])
        if quantize == "none":
            np.testing.assert_allclose(got[:1000], wanted, atol=1e-5)
        else:
            assert min(decibels(got[part], wanted[part]) for part in (slice(4), slice(900, 1000))) > 20


def step(x, h):
    return x * h + 1, 0.5 * h + x


def renamed(function, *names):
    return jax.jit(functools.wraps(function)(lambda x, h: dict(zip(names, function(x, h)))))


def pair(x, state):
    return x * state[0] - state[1], (state[1] + x, state[0])


@pytest.mark.parametrize(
    ("function", "state", "roles", "outputs"),
    [
        (renamed(step, "y", "new_h"), H, None, ["y"]),
        (jax.jit(step), H, "h=state:output_1", ["output_0"]),
        (renamed(step, "y", "h"), H, "h=state", ["y"]),
        (jax.jit(pair, donate_argnums=1), (H, H), None, ["output_0"]),
        (jax.jit(lambda x, h: (new := x + h, new), donate_argnums=1), H, None, ["output_0"]),
        (jax.jit(lambda x, h: x + h, donate_argnums=1), H, None, ["output_0"]),
        (jax.jit(lambda x, h: (x[0] - h[0], x), donate_argnums=1), H, None, ["output_0"]),
        (jax.jit(lambda x, n: (x * n, n + 1), donate_argnums=1), np.int32(0), None, ["output_0"]),
    ],
)
def test_evidence_of_state(function, state, roles, outputs, tmp_path):
    path, report = converted(tmp_path, (function, FRAME, state), roles=roles)
    assert report.verdict == "pass", report.summary
    run = Interpreter(str(path)).get_signature_runner("serving_default")
    for x in rand(4, 1, 8):
        result = function(x, jax.tree.map(jnp.array, state))
        y, *rest = (
            [result["y"], result.get("h", result.get("new_h"))]
            if isinstance(result, dict)
            else (result if isinstance(result, tuple) else [result])
        )
        got, state = run(x=x), rest[0] if rest else y
        assert list(got) == outputs
        np.testing.assert_allclose(got[outputs[0]], y, atol=1e-6)


@pytest.mark.parametrize(
    ("function", "state", "words"),
    [
        (jax.jit(step), H, "needs to know which inputs are state.*`h=state:output_1`"),
        (renamed(step, "x_out", "h_out"), H, "needs to know which inputs are state"),
        (jax.jit(step, donate_argnums=1), H, "which output is its next value: output_0, output_1"),
        (renamed(step, "y", "new_h"), jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), np.float32), "`b=1`"),
    ],
)
def test_a_guess_is_refused(function, state, words, tmp_path):
    with pytest.raises(InvalidOption, match=words):
        converted(tmp_path, (function, FRAME, state))


def test_initial_values_must_fit_and_are_part_of_the_reproducible_bytes(tmp_path):
    def content(**initial):
        return converted(tmp_path, (renamed(step, "y", "new_h"), FRAME, H), None, initial, parity="off")[0].read_bytes()

    assert content(h=FRAME) == content(h=FRAME.astype(np.float64)) != content()
    for initial, words in ({"hidden": FRAME}, "No input is named by initial_state/hidden"), ({"h": FRAME[0]}, r"\[8\]"):
        with pytest.raises(InvalidWeights, match=words):
            content(**initial)


@pytest.mark.parametrize("quantize", ["none", "int8_weights"])
def test_signatures_share_a_large_cache(quantize, tmp_path):
    cache = np.zeros((4096, 8), np.float32)
    functions = {
        "prefill": (jax.jit(lambda prompt: {"cache": jnp.tile(prompt, (2048, 1))}), rand(2, 8)),
        "decode": (jax.jit(lambda x, cache: {"y": cache[1] @ weight(8, 4), "new_cache": cache + x}), FRAME, cache),
        "peek": (jax.jit(lambda cache, x: {"first": cache[0] * x}), cache, FRAME),
    }
    path, report = converted(tmp_path, functions, quantize=quantize, max_memory="1 MB")
    assert (report.verdict, path.stat().st_size < cache.nbytes / 4) == ("pass", True), report.summary
    assert report.gate[0].measured > 2 * cache.nbytes
    prefill, decode, peek, reset = map(Interpreter(str(path)).get_signature_runner, [*functions, "reset"])
    prefill(prompt=rand(2, 8))
    decode(x=FRAME)
    np.testing.assert_allclose(peek(x=H + 1)["first"], rand(2, 8)[:1] + FRAME, atol=1e-6)
    reset()
    assert not peek(x=H + 1)["first"].any()
    assert [x.drift for x in emitter.compare(path, path).outputs] == [0] * 3

    functions["prefill"] = (jax.jit(lambda prompt: jnp.tile(prompt, (2048, 1))), rand(2, 8))
    with pytest.raises(InvalidOption, match="`decode/cache=state:prefill/output_0`"):
        converted(tmp_path, functions)


@pytest.mark.parametrize(("target", "fault"), [("portable", "assign"), ("micro", "reset")])
def test_the_check_catches_faults_in_the_variables(target, fault, tmp_path, monkeypatch):
    assign = variables._Graph.assign
    if fault == "assign":
        monkeypatch.setattr(variables._Graph, "assign", lambda graph, *args: graph.index and assign(graph, *args))
    else:
        monkeypatch.setattr(variables._Variable, "is_zero", True)
    _, report = converted(tmp_path, (renamed(step, "y", "new_h"), FRAME, H), None, {"h": FRAME}, target=target)
    assert report.verdict == "fail" and "calls and a reset" in report.summary
    assert ("after the reset" in report.summary) == (fault == "reset")


def test_the_snippet_verify_and_inspect(tmp_path, monkeypatch, capsys):
    path, report = converted(tmp_path, (renamed(step, "y", "new_h"), FRAME, H), None, {"h": H + 1})
    name_files(report, [], str(path))
    exec(report.signatures[0].code["python"], scope := {})
    assert capsys.readouterr().out.count("[[") == 3
    np.testing.assert_array_equal(scope["run"](x=H + 1)["y"], H + 2)
    check = functools.partial(emitter.verify, tmp_path / "serving_default.jaxexport", path, Options(state="internal"))
    assert (check(weights=tmp_path / "weights.npz").verdict, check().verdict) == ("pass", "fail")
    obstacles = {x: emitter.inspect(path, Options(target=x)).obstacles for x in ("micro", "gpu", "web")}
    assert [target for target, found in obstacles.items() if found] == ["gpu", "web"]


@pytest.mark.parametrize("options", [{"target": "micro"}, {"target": "ethos_u", "npu_compile": True}])
def test_the_header_of_an_integer_model(options, tmp_path):
    integer = {"quantize": "int8", "quantize_io": "integer", "format": "c_header"}
    path, report, _ = the_spotter(tmp_path, **integer, **options)
    assert report.verdict == "pass", report.summary
    assert "#define MODEL_RESOURCE_VARIABLES 3" in path.read_text()  # with the flag that survives Micro's reset
    assert {"AddCallOnce", "AddVarHandle", "AddReadVariable", "AddAssignVariable", "AddIf"} <= {
        *report.micro.registrations
    }


def test_a_slow_state_is_int16_in_an_int8_model(tmp_path):
    def average(x, level):
        new = 0.995 * level + 0.005 * (x @ weight(8, 8))
        return {"y": new @ weight(8, 4), "new_level": new}

    _, report = converted(
        tmp_path, (jax.jit(average), FRAME, H), FRAMES[:64] + 1, quantize="int8", target="micro", quantize_io="integer"
    )
    assert (report.verdict, report.state[0].dtype) == ("pass", "int16"), report.summary
