"""What `jax2tflite.convert` takes, and how its model is called."""

import gc
import tempfile
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax2tflite
from jax2tflite.schemas.problem import InvalidArtifact, InvalidOption, InvalidSamples, InvalidWeights
from tests.service.artifacts import run
from tests.support import rand

X = rand(2, 4)
PARAMS = {"dense": {"kernel": rand(4, 3), "bias": rand(3)}}


def apply(params, x):
    return {"y": x @ params["dense"]["kernel"] + params["dense"]["bias"]}


def assert_same(got, want, tolerance=1e-5):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(np.float32(ours), np.float32(theirs), rtol=tolerance, atol=tolerance)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)])
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def encode(self, features):
        return nnx.relu(self.norm(self.layers[0](features)))

    def __call__(self, features):
        return self.layers[1](self.dropout(self.encode(features)))


def test_a_module_becomes_a_checked_model_for_any_batch(tmp_path):
    (net := Net()).eval()
    model = jax2tflite.convert(net, X, shapes="b, ...")
    assert (model.report.verdict, model.report.functions) == ("pass", {"serving_default": "Net"})
    assert_same(model(rand(7, 4)), net(rand(7, 4)))
    assert_same(model(features=X), net(X))
    saved = model.save(str(tmp_path / "new/net.tflite")).read_bytes()
    assert saved == bytes(model)
    (earlier := tmp_path / "earlier").write_text("still in use")
    earlier.chmod(0o640)
    with earlier.open() as reader:
        model.save(earlier)
        assert (reader.read(), earlier.read_bytes(), earlier.stat().st_mode & 0o777) == ("still in use", saved, 0o640)
    assert_same(run(saved, features=X)["output_0"], net(X))
    assert_same(jax2tflite.convert(net.encode, X, parity="off")(X), net.encode(X))


def test_a_module_in_training_is_refused_and_left_as_it_was():
    net = Net()
    with pytest.raises(InvalidArtifact, match=r"changes .*dropout/.*module\.eval\(\)"):
        jax2tflite.convert(net, X)
    assert_same(net(X), Net()(X))


def test_modules_of_other_libraries():
    rngs, sequences, dense = nnx.Rngs(0), rand(2, 3, 4), linen.Dense(3)
    any_arguments = nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), nnx.relu)
    counts_keys = nnx.RNN(nnx.SimpleCell(4, 3, rngs=rngs))
    for module in any_arguments, counts_keys, dense.bind({"params": PARAMS["dense"]}):
        assert_same(jax2tflite.convert(module, sequences, parity="off")(sequences), module(sequences))


class Batch(NamedTuple):
    tokens: np.ndarray
    extra: dict


def test_pytrees_and_types_go_in_and_come_out_as_in_jax():
    def step(batch, key, *, scale):
        results = [batch.tokens + number for number in range(11)]
        return Batch(results, {2: batch.extra[1] * scale, 10: None}), jax.random.split(key)[0]

    batch, key = Batch(np.arange(3, dtype=np.int32), {1: jnp.bfloat16(X)}), jax.random.key(1)
    model = jax2tflite.convert(step, batch, key, example_kwargs={"scale": 1.0})
    (got, got_key), (want, want_key) = model(batch, key, scale=2.0), step(batch, key, scale=2.0)
    assert_same(got, want)
    assert got_key == want_key
    assert model.signatures["serving_default"].inputs == ["batch_tokens", "batch_extra_1", "key", "scale"]


@pytest.mark.parametrize("form", ["exported", "bytes", "path", "text"])
def test_an_artifact_in_any_form(form, tmp_path):
    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4"), np.float32)
    exported = jax.export.export(jax.jit(apply))(PARAMS, images)
    (path := tmp_path / "a.jaxexport").write_bytes(exported.serialize())
    source = {"exported": exported, "bytes": exported.serialize(), "path": path, "text": str(path)}[form]
    model = jax2tflite.convert(source, weights=PARAMS, dims={"b": 2}, parity="off")
    assert_same(model(X), apply(PARAMS, X))
    with pytest.raises(ValueError, match=r"x has the shape \[3, 4\], and the model takes \[2, 4\]"):
        model(rand(3, 4))


def test_an_artifact_that_jax_no_longer_reads_is_called_by_name(monkeypatch):
    def refuse(_):
        raise ValueError("expired")

    artifact = jax.export.export(jax.jit(lambda x, y: (x - y,)))(X, X).serialize()
    monkeypatch.setattr(jax.export, "deserialize", refuse)
    assert_same(jax2tflite.convert(artifact, samples=(X, 2 * X))(X, y=2 * X), {"output_0": -X})


def test_weights_as_a_file_and_as_a_lone_array(tmp_path):
    np.savez(tmp_path / "w.npz", **{f"dense/{name}": x for name, x in PARAMS["dense"].items()})
    model = jax2tflite.convert(apply, PARAMS, X, weights=str(tmp_path / "w.npz"), parity="off")
    assert_same(model(X), apply(PARAMS, X))
    w = jnp.bfloat16(rand(4, 3)).T
    assert_same(jax2tflite.convert(lambda x, w: x @ w.T, X, w, weights=w, parity="off")(X), X @ np.float32(w).T)
    with pytest.raises(InvalidWeights, match="Say which"):
        jax2tflite.convert(lambda x, w: x * w, X, X, weights=X)


def test_samples_as_pytrees_arrays_names_and_files(tmp_path):
    def add(pair):
        return pair["left"] + pair["right"]

    pair = {"left": X, "right": jnp.bfloat16(X)}
    np.savez(tmp_path / "s.npz", X, X)
    samples = [pair, (pair,), {"pair_left": X, "pair_right": X}, tmp_path / "s.npz"]
    report = jax2tflite.convert(add, {"left": X, "right": X}, samples=iter(samples)).report
    assert len({check.sample for check in report.checks if check.origin == "user"}) == 4
    with pytest.raises(InvalidSamples, match="Give a tuple of its arguments"):
        jax2tflite.convert(add, pair, samples=(X, X))


def test_a_model_with_integer_io_still_takes_and_gives_floats():
    shapes = (None, "b, _")
    options = {"quantize": "int8", "quantize_io": "integer"}
    model = jax2tflite.convert(apply, PARAMS, X, shapes=shapes, weights=PARAMS, samples=rand(64, 4), **options)
    assert_same(model(rand(64, 4)), apply(PARAMS, rand(64, 4)), tolerance=0.1)


def test_several_signatures_and_a_gradient():
    double, square = (jax.export.export(jax.jit(f))(X) for f in (lambda x: [2 * x], lambda x: x * x))
    model = jax2tflite.convert({"double": double, "square": square}, gradient=True, parity="off")
    assert_same(model.signatures["double"](X), [2 * X])
    assert_same(model.signatures["square_gradient"](x=X, output_0_cotangent=np.ones_like(X)), {"x_gradient": 2 * X})
    with pytest.raises(TypeError, match="several signatures"):
        model(X)


def test_arguments_named_like_keywords_of_ours_or_of_the_runtime(tmp_path, monkeypatch):
    def function(self, weights, file, *, shapes):
        return (self - weights) @ PARAMS["dense"]["kernel"] + (file * shapes).sum()

    sample = {"self": X, "weights": 2 * X, "file": 3 * X, "shapes": 4 * X}
    model = jax2tflite.convert(function, X, X, X, example_kwargs={"shapes": X}, samples=sample, quantize="int16x8")
    assert model.signatures["serving_default"].inputs == ["self_", "weights", "file", "shapes"]
    assert_same(model(**sample), function(**sample), tolerance=0.1)
    monkeypatch.chdir(model.save(tmp_path / "m.tflite").parent)
    exec(model.report.signatures[0].code["python"], {"print": (printed := []).append})
    assert_same(printed, [np.zeros((2, 3), np.float32)], tolerance=0.1)


def test_a_diverged_weight_goes_by_the_callers_name():
    params = jax.tree.map(np.copy, PARAMS)
    params["dense"]["kernel"][1, 2] = np.nan
    with pytest.raises(InvalidWeights, match=r"diverged: params/dense/kernel \(NaN in 1 of 12 elements\), read at"):
        jax2tflite.convert(lambda x: apply(params, x), X, parity="off")
    (net := Net()).eval()
    net.layers[1].bias[...] = jnp.float32([0, np.inf, 0])
    with pytest.raises(InvalidWeights, match=r"diverged: layers/1/bias"):
        jax2tflite.convert(net, X)


def test_a_wrong_call_is_refused():
    model = jax2tflite.convert(lambda x, n: x * n, X, 1, parity="off")
    assert_same(model(np.float64(X), n=3), 3 * X)
    for args, kwargs in ((X,), {}), ((X, 1, 1), {}), (([X, 1],), {}), ((1,), {"x": X}), ((X, 1), {"m": 1}):
        with pytest.raises(TypeError, match=r"the inputs \(x, n\)"):
            model(*args, **kwargs)
    with pytest.raises(ValueError, match="cannot hold"):
        model(X, 1.5)


@pytest.mark.parametrize(
    ("source", "examples", "options", "kind", "words"),
    [
        (jnp.sin, [X], {"quantise": "int8"}, InvalidOption, "no option 'quantise'"),
        ("nowhere.jaxexport", [], {}, InvalidOption, "does not exist"),
        (b"no artifact at all", [], {}, InvalidArtifact, "artifact"),
        (b"an artifact", [X], {}, InvalidOption, "no example arguments"),
        (X, [], {}, InvalidArtifact, "cannot be converted"),
        ({"a": jnp.sin, "b": jnp.cos}, [X], {}, InvalidOption, "Export each function"),
    ],
)
def test_refusals(source, examples, options, kind, words):
    with pytest.raises(kind, match=words):
        jax2tflite.convert(source, *examples, **options)


def test_a_header_is_saved_but_not_called_and_nothing_is_left_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = jax2tflite.convert(jnp.sin, X, format="c_header", metadata={"labels": "cat"}, parity="off")
    assert b"#" in bytes(model)
    with pytest.raises(InvalidOption, match="Save it"):
        model(X)
    del model
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_an_integer_model_takes_the_same_bytes_as_jax():
    pixels = list(np.random.default_rng(0).integers(0, 256, (8, 4, 16), np.uint8))
    weights = np.linspace(-1, 1, 128, dtype=np.float32).reshape(16, 8)
    options = {"samples": pixels, "quantize": "int8", "quantize_io": "integer", "backend": "direct"}
    model = jax2tflite.convert(lambda x: (x / 255 - 0.5) @ weights, pixels[0], **options)
    np.testing.assert_allclose(model(pixels[1]), (pixels[1] / 255 - 0.5) @ weights, atol=0.05)
