"""The budgets, and the comparison of two models, in the real interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax2tflite import emitter
from jax2tflite.schemas import InvalidModel, InvalidOption, InvalidSamples, Options
from tests.support import export, rand

W, X = rand(64, 8), rand(1, 64)


@pytest.fixture
def make(tmp_path):
    """Converts a function to a file of that name, and returns the report's gate by budget."""

    def make(name, function, *args, shapes=None, baseline=None, samples=None, **options):
        (artifact := tmp_path / "a.jaxexport").write_bytes(export(function, *(args or [X]), shapes=shapes))
        if samples is not None:
            np.savez(tmp_path / "samples.npz", samples)
        files = {"samples": [] if samples is None else [tmp_path / "samples.npz"]}
        options = Options(backend="direct", parity="off", **options)
        make.report = emitter.convert(
            artifact, tmp_path / name, options, baseline=baseline and tmp_path / baseline, **files
        )
        return {check.name: check for check in make.report.gate}

    return make


@pytest.mark.parametrize(("given", "size"), [("70 MB", 70_000_000), ("1.5KiB", 1536), ("900", 900), (5e6, 5_000_000)])
def test_a_size_may_have_a_unit(given, size):
    assert Options.parse({"max_size": given}).max_size == size


@pytest.mark.parametrize(
    "given", [{"max_size": "70,000"}, {"max_size": True}, {"oldest_runtime": 2.2}, {"max_slowdown": 0.1}]
)
def test_an_ambiguous_budget_is_refused(given):
    with pytest.raises(InvalidOption, match=next(iter(given))):
        Options.parse(given)


def test_the_size_budget_is_exact_and_leaves_the_bytes_alone(make, tmp_path):
    def function(x):
        return x @ W

    make("free", function)
    size = (tmp_path / "free").stat().st_size
    assert make("fits", function, max_size=size)["max_size"].passed
    broken = make("over", function, max_size=size - 100)["max_size"]
    assert not broken.passed and "100 bytes" in broken.message
    assert (tmp_path / "over").read_bytes() == (tmp_path / "free").read_bytes()


def test_int4_breaks_an_old_runtime_and_is_noted_without_a_budget(make):
    w = rand(64, 256)
    broken = make("m", lambda x: x @ w, quantize="int4_weights", oldest_runtime="2.14")["oldest_runtime"]
    assert (broken.passed, broken.measured) == (False, "2.21") and "FULLY_CONNECTED (2.21)" in broken.message
    assert any("needs runtime 2.21" in note for note in make.report.notes)
    assert make("m", lambda x: x @ w, oldest_runtime="2.14")["oldest_runtime"].passed  # which needs 2.9, not 2.90


def test_memory_is_that_of_the_largest_sample_and_includes_loops(make):
    def looping(x):
        return jax.lax.while_loop(lambda x: x[0, 0] < 9, lambda x: x + jnp.tanh(x.T @ x).max() + 2, x)

    assert make("m", lambda x: x @ W, max_memory=10**6)["max_memory"].measured == 4 * (64 + 8)
    unknown = make("m", lambda x: x @ W, shapes=["b, _"], max_memory=10**6)["max_memory"]
    assert not unknown.passed and "`dims`" in unknown.message
    assert (
        make("m", lambda x: x @ W, shapes=["b, _"], samples=rand(50, 64), max_memory=1)["max_memory"].measured == 14400
    )
    square = make("m", looping, shapes=["1, n"], samples=rand(1, 300), max_memory=10**5)["max_memory"]
    assert not square.passed and square.measured > 4 * 300 * 300


def test_drift_is_the_worst_samples_difference_over_the_baselines_size(make):
    rows = rand(6, 64)
    make("old", lambda x: {"y": x @ W, "label": (x @ W).argmax(-1)})
    given = {"baseline": "old", "samples": rows, "max_drift": 0.005}
    gate = make("new", lambda x: {"y": x @ (1.01 * W), "label": (x @ W).argmax(-1)}, **given)
    squares = np.square(rows @ W)
    assert gate["max_drift"].measured == pytest.approx(0.01 * np.sqrt(squares.mean(1).max() / squares.mean()), 1e-3)
    assert gate["signature"].passed and not gate["max_drift"].passed
    assert [(x.name, x.samples, x.top1) for x in make.report.baseline.outputs] == [("label", 6, None), ("y", 6, 1)]
    nan = make("new", lambda x: {"y": jnp.log(x @ W), "label": (x @ W).argmax(-1)}, **{**given, "max_drift": 1e9})
    assert (nan["max_drift"].passed, nan["max_drift"].measured) == (False, None)


@pytest.mark.parametrize(
    ("function", "args", "said", "is_run"),
    [
        (lambda image, k: {"y": image @ W * k}, (X, X[0, 0]), "The input `x` is renamed to `image`", True),
        (lambda k, x: {"y": x @ W * k}, (X[0, 0], X), "The inputs are in another order", True),
        (lambda x, k: {"y": x @ W * k, "z": x}, (X, X[0, 0]), "The output `z`, float32[1, 64], is new", True),
        (lambda x, k: {"y": x @ W * k}, (X, np.int32(1)), "was float32[], and is now int32[]", True),
        (lambda x: {"y": x @ W}, (X,), "The input `k`, float32[], is gone", False),
    ],
)
def test_each_change_of_signature_fails(make, function, args, said, is_run):
    make("old", lambda x, k: {"y": x @ W * k}, X, X[0, 0])
    gate = make("new", function, *args, baseline="old", max_slowdown=1000)
    assert not gate["signature"].passed and said in gate["signature"].message
    assert gate["max_slowdown"].passed == is_run


def test_a_model_with_far_more_work_is_slower(make):
    w = rand(256, 256) / 16

    def layers(count):
        return lambda x: jax.lax.fori_loop(0, count, lambda _, x: jnp.tanh(x @ w), x, unroll=True)

    make("old", layers(1), x := rand(8, 256))
    slower = make("new", layers(40), x, baseline="old", max_slowdown=2)["max_slowdown"]
    assert not slower.passed and slower.measured > 2 and "times as long" in slower.message


def test_a_header_is_its_own_baseline_and_its_memory_is_the_arena(make):
    options = {"format": "c_header", "target": "micro", "samples": rand(4, 64)}
    make("old.h", lambda x: x @ W, **options)
    gate = make("new.h", lambda x: x @ W, baseline="old.h", max_drift=0, max_memory=10**6, max_size=10**6, **options)
    assert all(check.passed for check in gate.values())
    assert (gate["max_memory"].measured, gate["max_size"].measured) == (
        make.report.micro.arena_bytes,
        make.report.model.size,
    )


def test_compare_needs_no_artifact(make, tmp_path):
    old, new, samples = (tmp_path / name for name in ("old", "new", "s.npz"))
    make("old", lambda x: x @ W, shapes=["b, _"])
    make("new", lambda image: jnp.abs(image @ W), shapes=["b, _"])
    np.savez(samples, x=(rows := rand(5, 64)), expected_output_0=rows @ W)  # by the old model's names
    found = emitter.compare(old, new, samples=[samples])
    assert (found.changed_ops, found.gate, found.latency[0].shapes) == ({"ABS": (0, 1)}, [], {"image": [5, 64]})
    assert found.outputs[0].max_abs_difference == pytest.approx(-2 * (rows @ W).min(), 1e-4)
    assert [x.name for x in emitter.compare(old, new, Options(max_size=10**6)).gate if not x.passed] == ["signature"]

    np.savez(samples, image=rand(5, 3))
    with pytest.raises(InvalidSamples, match="does not fit the model"):
        emitter.compare(old, new, samples=[samples])
    old.write_bytes(old.read_bytes()[:100])
    with pytest.raises(InvalidModel, match="The old model is truncated"):
        emitter.compare(old, new)


def test_inspect_describes_a_tflite(make, tmp_path):
    make("m", lambda x: {"y": jnp.cumsum(x @ W, 0)}, shapes=["b, _"], metadata='{"labels": "a,b"}')
    found = emitter.inspect(tmp_path / "m")
    assert [x.spelled for x in found.inputs + found.outputs] == ["float32[?, 64]", "float32[?, 8]"]
    assert (found.model.metadata["labels"], found.model.size) == ("a,b", (tmp_path / "m").stat().st_size)
    assert not found.obstacles and emitter.inspect(tmp_path / "m", Options(target="micro")).obstacles


@pytest.mark.parametrize(
    "options",
    [
        {"target": "web"},
        {"target": "micro"},
        {"quantize": "int8"},
        {"quantize": "int8_weights", "quantize_skip": "nothing"},
        {"gradient": True},
    ],
)
def test_inspect_refuses_what_convert_does(make, tmp_path, options):
    with pytest.raises((InvalidOption, InvalidSamples)) as refusal:
        make("m", lambda x: x @ W, shapes=["b, _"], **options)
    with pytest.raises(refusal.type) as inspected:
        emitter.inspect(tmp_path / "a.jaxexport", Options(backend="direct", **options))
    assert str(inspected.value) == str(refusal.value)
