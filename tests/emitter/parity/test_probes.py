import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax2tflite.emitter.parity import conditioning
from jax2tflite.emitter.parity.reference import Reference
from tests.support import rand

X, W = rand(4, 6), rand(6, 6)


def attend(x, mask, empty):
    return jnp.where(mask.any(-1, keepdims=True), jax.nn.softmax(jnp.where(mask, x, -1e9)), empty)


def length(x):
    return jnp.linalg.norm(x, axis=-1, keepdims=True)


def blur(x, zeros=0):
    return lax.conv(x[None, None], np.pad(W[:3, :3], zeros)[None, None], (1, 1), "SAME")


def counted(x):
    return lax.while_loop(lambda x: x.sum() < 50, lambda x: abs(x) + 1, x)


# The function, one that differs from it only on rare inputs, and a probe that tells them apart.
LOOKALIKES = {
    "a zero row": (lambda x: jnp.where(length(x) > 0, x, 1), lambda x: x + 0),
    "the program's constants": (lambda x: jnp.where((2 * x + 1).astype(int) == 255, 0, x), lambda x: x + 0),
    "magnitudes of 1e-06": (jnp.log1p, lambda x: jnp.log(1 + x)),
    "magnitudes of 10000": (lambda x: x + 0, lambda x: jnp.clip(x, -3000, 3000)),
    "ties": (lambda x: x.argmax(1), lambda x: 5 - x[:, ::-1].argmax(1)),
    "magnitudes of 100": (counted, lambda x: jnp.minimum(counted(x), 60)),
}


def failed_probes(bench, function, lookalike, *args, options=None, **how):
    bench.export(lookalike, *args, **how).convert(options={"parity": "off"})
    report = bench.export(function, *args, **how).verify(options=options)
    failed = [check for check in report.checks if check.failed and check.decisive]
    assert (report.verdict, {check.origin for check in failed}) == ("fail", {"probe"})
    return [check.sample for check in failed]


@pytest.mark.parametrize("probe", LOOKALIKES)
def test_a_probe_decides_the_verdict(bench, probe):
    assert probe in failed_probes(bench, *LOOKALIKES[probe], X)


@pytest.mark.parametrize("size", [3e-6, 2e-4, 0.03, 700])
def test_a_formula_that_is_wrong_in_a_narrow_range(bench, size):
    def lookalike(x, y):
        return jnp.hypot(x, y) * jnp.where(jnp.maximum(abs(abs(x) - size), abs(abs(y) - size)) < size / 8, 1.5, 1)

    assert all(name.startswith("magnitudes from") for name in failed_probes(bench, jnp.hypot, lookalike, X[0], X[0]))


def test_arithmetic_that_needs_no_rounding_excuses_nothing(bench):
    functions = (lambda x: jnp.where(2 * x - 1 == 74, 0, x)), (lambda x: x + 0)
    assert "the program's constants" in failed_probes(bench, *functions, X)


def test_nan_in_one_input_alone(bench):
    functions = jnp.add, lambda x, y: jnp.where(x == x, x + y, y)
    assert failed_probes(bench, *functions, X, X)[0].startswith("NaN and infinity in")


@pytest.mark.parametrize(
    ("probe", "function", "lookalike"),
    [
        ("NaN and infinity", lambda x: jax.nn.relu(x @ W), lambda x: jnp.fmax(x @ W, 0)),
        ("NaN and infinity", lambda x: jnp.where(x == x, x, 0) @ W, lambda x: x @ W),
        ("infinity", lambda x: x.sum(), lambda x: jnp.minimum(x.sum(), 3e38)),
        ("minus infinity", lambda x: x.sum(), lambda x: x.sum() + 0 * jnp.minimum(x.sum(), 0)),
        ("NaN and infinity", lambda x: blur(x), lambda x: jnp.nan_to_num(blur(x))),
        ("NaN and infinity", lambda x: blur(x), lambda x: blur(x) + 0 * x.sum()),
    ],
    ids=["lost", "leaked", "clamped", "made NaN", "lost by a filter", "spread far"],
)
def test_nan_and_infinity_count_by_default(bench, probe, function, lookalike):
    assert probe in failed_probes(bench, function, lookalike, rand(12, 6))


def test_the_algorithm_of_a_transform_decides_where_nan_goes_but_excuses_no_wrong_number(bench):
    def spectrum(x):
        return jnp.log(abs(jnp.fft.rfft(x)))

    bench.export(lambda x: spectrum(x) + 0 * x.sum(), X).convert(options={"parity": "off"})
    report = bench.export(spectrum, X).verify()
    assert (report.verdict, "depends on its algorithm" in report.notes[0]) == ("pass", True)
    assert "a zero row" in failed_probes(bench, spectrum, lambda x: spectrum(x) + ~x.any(1).all(), X)


def test_nan_may_spread_through_a_filters_zero_taps(bench):
    bench.export(lambda x: blur(x, zeros=1), rand(12, 6)).convert(options={"parity": "off"})
    report = bench.export(blur, rand(12, 6)).verify()
    (probe,) = (check for check in report.checks if check.sample == "NaN and infinity")
    assert (report.verdict, probe.decisive, probe.outputs[0].excused > 0) == ("pass", True, True)


@pytest.mark.parametrize("options", [{"target": "gpu"}, {"quantize": "int8_weights"}])
def test_a_model_that_promises_nothing_of_nan_is_not_probed_with_it(bench, options):
    bench.export(lambda x: jnp.fmax(x @ W, 0), X).convert(options={"parity": "off"})
    assert bench.export(lambda x: jax.nn.relu(x @ W), X).verify(options=options).verdict == "pass"


def test_a_fully_masked_row(bench):
    functions = (lambda x, mask: attend(x, mask, 0)), (lambda x, mask: attend(x, mask, 1))
    assert "a fully masked row" in failed_probes(bench, *functions, X, X > 0)


def test_an_index_that_counts_from_the_end(bench):
    functions = (lambda x, i: x[i[1]]), (lambda x, i: x[jnp.maximum(i[1], 0)])
    assert "negative indices" in failed_probes(bench, *functions, X, np.arange(9))


def test_eigenvalues_have_one_right_value_though_their_vectors_do_not(bench):
    def values(x, of_zeros):
        return jnp.linalg.eigvalsh(x) + jnp.where(x.any(), 0, of_zeros)

    assert "zeros" in failed_probes(bench, lambda x: values(x, 0), lambda x: values(x, 1), rand(3, 3))


def test_the_size_at_which_something_is_empty(bench):
    functions = (lambda x: x[3:].max(initial=-9e9)), (lambda x: x[3:].max(initial=-8e9))
    bench.export(functions[1], rand(7), shapes=["n"]).convert(options={"parity": "off"})
    report = bench.export(functions[0], rand(7), shapes=["n"]).verify(samples=[bench.npz(x=rand(7))])
    assert report.verdict == "fail"
    assert [x.sample for x in report.checks if x.failed] == ["an empty value at n=3", "an empty value at n=1"]


def test_a_probe_on_which_jax_is_ill_conditioned_decides_nothing(bench):
    """Both are right, and with large inputs each is mostly rounding."""
    bench.export(lambda x: (x * x + 1) - x * x, X).convert(options={"parity": "off"})
    report = bench.export(lambda x: (x + 1) * (x - 1) - x * x + 2, X).verify()
    assert report.verdict == "pass"
    assert {x.status for x in report.checks if x.sample == "magnitudes of 10000"} == {"inconclusive"}


def test_a_costly_program_is_perturbed_only_until_that_explains_a_difference(bench, monkeypatch):
    """One element in 500 is mostly rounding. Every runtime meets that difference, and they share the runs."""
    runs, perturbed = collections.Counter(), Reference.perturbed
    monkeypatch.setattr(conditioning, "_COSTLY", 0)
    monkeypatch.setattr(Reference, "perturbed", lambda *given: runs.update([given[1].name]) or perturbed(*given))
    large = np.float32(np.arange(500) == 0) * 1e7
    bench.export(lambda x: x * 3, rand(500)).convert(options={"parity": "off"})
    report = bench.export(lambda x: (x + large * x * x) * 3 - large * x * x * 3, rand(500)).verify()
    checks = [x for x in report.checks if x.sample == "generated 1"]
    assert len(checks) > 1 and all(x.status == "pass" and x.outputs[0].excused == 1 for x in checks)
    assert 2 <= runs["generated 1"] < 5


def test_a_probe_on_which_a_product_overflows_only_advises_for_a_gpu(bench):
    bench.export(lambda x: jnp.isfinite(x), X).convert(options={"parity": "off"})
    report = bench.export(lambda x: jnp.isfinite(x**12), X).verify(options={"target": "gpu"})
    assert (report.verdict, "a product overflows" in report.notes[0]) == ("pass", True)
    assert bench.verify().verdict == "fail"


def test_a_probe_on_which_a_loop_never_ends_is_dropped(bench):
    report = bench.export(lambda x: lax.while_loop(lambda x: abs(x).max() < 9, lambda x: 2 * x, x), X).convert()
    probes = {check.sample for check in report.checks}
    assert (report.verdict, "zeros" in probes, "a zero row" in probes) == ("pass", False, True)


def test_conditions_that_went_only_one_way_are_listed_by_line(bench):
    def step(h, row):
        h = jnp.where(jnp.tanh(h) > 2, 0, h)
        h = jnp.where(row > 40, h, h @ W)
        return lax.switch((h[0] > 0).astype(int), [jnp.sin, jnp.cos, jnp.tanh], h + row), None

    report = bench.export(lambda x: lax.scan(step, np.ones(6, np.float32), x)[0], X).convert()
    first = step.__code__.co_firstlineno
    assert [(x.op, x.source.line - first, x.never) for x in report.untried] == [
        ("select", 1, ["true"]),
        ("case", 3, ["branch 2"]),
    ]
    assert (report.verdict, f"{__file__}:{first + 1} (never true)" in report.notes[-1]) == ("pass", True)
