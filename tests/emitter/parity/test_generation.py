import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax2tflite.emitter.frontend.loading import load_entries
from jax2tflite.emitter.ir import workspace
from jax2tflite.emitter.parity import generation
from jax2tflite.schemas.limits import Limits
from jax2tflite.schemas.options import Options
from tests.support import rand

MANY = np.zeros(500, np.int32)


def drawn(bench, function, *args, **how):
    with workspace():
        (entry,) = load_entries(bench.export(function, *args, **how).artifact, Options(), [], Limits(), lambda _: None)
        return [generation.draw(entry, sizes, n) for n, sizes in enumerate(generation.planned_sizes(entry), 1)]


@pytest.mark.parametrize(
    "function",
    [
        lambda i: jnp.asarray(rand(37, 2))[i],
        lambda i: jnp.take(rand(2, 37), i, axis=1),
        lambda i: jax.nn.one_hot(i, 37),
        lambda i: jnp.zeros(37).at[i].add(1),
        lambda i: lax.scan(lambda total, j: (total + jnp.asarray(rand(37))[j], None), 0.0, i)[0],
    ],
    ids=["index", "take", "one_hot", "scatter", "in a loop"],
)
def test_indices_cover_their_range_and_stay_in_it(cold_bench, function):
    for sample in drawn(cold_bench, function, MANY):
        assert (sample.inputs["i"].min(), sample.inputs["i"].max()) == (0, 36)


def test_the_start_of_an_update_leaves_it_room(cold_bench):
    samples = drawn(cold_bench, lambda cache, at: lax.dynamic_update_slice(cache, jnp.ones(3), [at]), rand(4), 0)
    assert {int(sample.inputs["at"]) for sample in samples} <= {0, 1}


def test_inputs_suit_what_is_done_with_them(cold_bench):
    def step(x, weights, variance, mask, count):
        y = (x @ weights) * lax.rsqrt(variance + 1e-5) * mask
        return lax.fori_loop(0, count, lambda _, y: jnp.sin(y), y)

    for sample in drawn(cold_bench, step, rand(4, 400), rand(400, 50), rand(50), np.ones((4, 50), np.int32), 1):
        assert sample.inputs["x"].std() == pytest.approx(1, rel=0.1)
        assert sample.inputs["weights"].std() == pytest.approx(1 / 20, rel=0.1)
        assert sample.inputs["variance"].min() > 0
        assert set(sample.inputs["mask"].flat) == {0, 1}
        assert 1 <= sample.inputs["count"] <= 9


def test_symbolic_sizes_differ_and_meet_the_constraints(cold_bench):
    samples = drawn(cold_bench, jnp.sin, rand(1, 40), shapes=["b, 4*t"], constraints=["t >= 10"])
    shapes = [sample.inputs["x"].shape for sample in samples]
    assert len(set(shapes)) == 3
    assert all(b > 1 and t >= 40 and t % 4 == 0 for b, t in shapes)


def test_a_cache_is_longer_than_what_is_written_to_it(cold_bench):
    def write(cache, x):
        return lax.dynamic_update_slice(cache, x, (1,))

    samples = drawn(cold_bench, write, rand(5), rand(2), shapes=["c", "t"], constraints=["c >= t"])
    assert all(sample.sizes["c"] > sample.sizes["t"] > 1 for sample in samples)


def test_the_same_request_gets_the_same_checks(bench):
    bench.export(jnp.tanh, rand(9))
    assert bench.convert().checks == bench.convert().checks


@pytest.mark.parametrize("function", [jnp.arccosh, jnp.arcsin, jnp.linalg.cholesky])
def test_inputs_are_drawn_again_until_jax_is_finite(bench, function):
    report = bench.export(function, rand(5, 5)).convert()
    assert report.verdict == "pass"
    assert {check.outputs[0].elements for check in report.checks if check.origin == "generated"} == {25}


def test_nothing_but_nan_proves_nothing(bench):
    report = bench.export(lambda x: jnp.sqrt(-1 - x * x), rand(3)).convert()
    assert report.verdict == "unverified"
    assert "only NaN" in report.summary


def test_a_constant_result_is_noted(bench):
    report = bench.export(lambda x: jnp.sin(x) > 2, rand(3)).convert()
    assert report.verdict == "pass"
    assert "constant" in report.notes[0]
