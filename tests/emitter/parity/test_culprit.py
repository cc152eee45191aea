import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax2tflite.emitter.ir import Value, apply, ops
from jax2tflite.emitter.lowering.registry import RULES
from tests.support import rand

FILTERS, TABLE, HIDDEN = rand(3, 3, 2, 4) / 4, rand(10, 16), rand(16, 16) / 4
SHIFTS, BIAS = rand(4), rand(16)
IMAGE, IDS = rand(2, 4, 4, 2), np.int32([[1, 7], [0, 3]])


def network(image, ids):
    with jax.named_scope("stem"):
        x = convolve(image)
        x = x - SHIFTS  # subtract
        x = jnp.maximum(x, 0)  # maximum
        x = lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")  # reduce_window
        x = lax.rev(x, [1])  # reverse
    words = jnp.asarray(TABLE)[ids]  # gather
    words = words.sum(1)  # reduce
    x = x.reshape(2, 16) + words
    with jax.named_scope("head"):
        x = x @ HIDDEN  # dot_general
        x = x + BIAS
        gate = jnp.tanh(x)  # tanh
        x = x * gate  # multiply
        x = jnp.sort(x)  # sort
        scale = lax.rsqrt(jnp.abs(x) + 1)  # rsqrt
        x = jnp.exp(scale)  # exponential
        x = x / (2 + gate)  # divide
    return {"y": x + 1}


def convolve(x):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, FILTERS, (1, 1), "SAME", dimension_numbers=numbers)  # convolution


def line_of(marker):
    lines = Path(__file__).read_text().splitlines()
    [number] = [i for i, line in enumerate(lines, 1) if line.endswith(f"  # {marker}")]
    return number


def mutate(monkeypatch, op, bug):
    """`bug` gets the rule's first result, and its operands."""
    rule = RULES[op]

    def faulty(*operands, **options):
        results = rule.function(*operands, **options)
        first, *others = [results] if isinstance(results, Value) else results
        return [bug(first, *operands) if first.dtype.kind == "f" and first.rank else first, *others]

    monkeypatch.setitem(RULES, op, dataclasses.replace(rule, function=faulty))


def slightly_off(result, *_):
    return result * 1.02


BUGS = {
    "convolution": slightly_off,
    "subtract": lambda _, x, y: x + y,
    "maximum": lambda _, x, y: apply(ops.Maximum, x, y - 0.1),
    "reduce_window": lambda result, *_: result / 4,
    "reverse": lambda _, x: x,
    "gather": slightly_off,
    "reduce": lambda result, *_: result + 0.1,
    "dot_general": slightly_off,
    "tanh": lambda _, x: apply(ops.Logistic, x),
    "multiply": slightly_off,
    "sort": lambda _, x: x,
    "rsqrt": lambda _, x: 1 / x,
    "exponential": lambda _, x: 1 + x + x * x / 2,
    "divide": lambda _, x, y: x * y,
}


@pytest.mark.parametrize(("op", "backend"), [*((op, "direct") for op in BUGS), ("dot_general", "tf"), ("tanh", "tf")])
@pytest.mark.slow
def test_a_mutant_is_traced_to_its_line(bench, monkeypatch, op, backend):
    mutate(monkeypatch, op, BUGS[op])
    report = bench.export(network, IMAGE, IDS).convert(options={"backend": backend})
    culprit = report.culprit
    assert (report.verdict, culprit.cause, culprit.op, culprit.exact) == ("fail", "wrong_op", op, True)
    assert (culprit.source.file, culprit.source.line) == (__file__, line_of(op))
    assert culprit.error_in < 1e-5 < 1e-3 < culprit.error_out == culprit.trace[culprit.position].error
    assert f"{__file__}:{line_of(op)}" in report.summary


def test_the_network_passes_without_a_bug(bench):
    report = bench.export(network, IMAGE, IDS).convert()
    assert (report.verdict, report.culprit, bench.failing.exists()) == ("pass", None, False)


def test_the_name_stack_and_symbolic_sizes(bench, monkeypatch):
    def layer(x):
        with jax.named_scope("encoder"):
            return jax.jit(jnp.tanh)(x @ HIDDEN).mean(0)

    mutate(monkeypatch, "tanh", slightly_off)
    report = bench.export(layer, rand(3, 16), shapes=["b, 16"]).convert()
    assert report.culprit.op == "tanh"
    assert "encoder" in report.culprit.source.name
    assert "(b=" in report.summary


def recurrent(x, count):
    def step(i, h):
        h = h @ HIDDEN + x
        return lax.cond(i >= 2, squashed, jnp.sin, h)

    return lax.fori_loop(0, count + 3, step, x) + 1


def squashed(x):
    return jnp.cos(jnp.tanh(x))  # squashed


def test_a_bug_is_traced_into_a_loop_and_a_branch(bench, monkeypatch):
    mutate(monkeypatch, "tanh", slightly_off)
    report = bench.export(recurrent, rand(2, 16), 1).convert()
    assert (report.culprit.cause, report.culprit.op, report.culprit.source.line) == (
        "wrong_op",
        "tanh",
        line_of("squashed"),
    )
    assert "in branch 1 of the case" in report.summary
    assert "in iteration 3 of the loop" in report.summary


@pytest.mark.parametrize(("shape", "backend"), [("t, 16", "direct"), ("4, 16", "tf")], ids=["symbolic", "unrolled"])
def test_a_bug_is_traced_into_a_scan(bench, monkeypatch, shape, backend):
    mutate(monkeypatch, "tanh", slightly_off)
    bench.export(lambda xs: lax.scan(lambda h, x: (squashed(h @ HIDDEN + x), h), BIAS, xs), rand(4, 16), shapes=[shape])
    culprit = bench.convert(options={"backend": backend}).culprit
    assert (culprit.op, culprit.source.line, culprit.exact) == ("tanh", line_of("squashed"), True)


def test_an_op_that_only_moves_data_is_not_blamed_for_rounding(bench, monkeypatch):
    """The slice keeps the small elements, beside which the error of the sum is large."""
    mutate(monkeypatch, "add", lambda result, *_: result + 1e-4)
    bench.export(lambda x: (x + x[::-1] ** 2)[2:4], rand(6))
    culprit = bench.convert(samples=[bench.npz(x=[500, 600, 1e-3, 2e-3, 400, 300])]).culprit
    assert (culprit.cause, culprit.op) == ("rounding", "add")


@pytest.mark.parametrize(("before", "after"), [(16, 41), (128, 97)])
def test_a_tie_that_jit_breaks_the_other_way_passes(bench, before, after):
    def enlarge(x):
        return jnp.tanh(jax.image.resize(x, (after,), "nearest") @ rand(after, 2) / 9)

    bench.export(enlarge, x := rand(before))
    for report in (bench.convert(), bench.convert(samples=[bench.npz(x=x)])):
        assert report.verdict == "pass"
        assert f"rounding tie at floor, {__file__}" in report.notes[0]


def test_a_tie_hides_no_bug(bench, monkeypatch):
    mutate(monkeypatch, "tanh", slightly_off)
    report = bench.export(lambda x: jnp.tanh(jax.image.resize(x, (41,), "nearest")), rand(16)).convert()
    assert (report.verdict, report.culprit.op) == ("fail", "tanh")


def test_a_tie_in_the_data_passes(bench, monkeypatch):
    mutate(monkeypatch, "divide", lambda result, *_: result * (1 - 2e-7))
    bench.export(lambda x: jnp.floor(x / 0.1).astype(int), rand(3))
    report = bench.convert(samples=[bench.npz(x=[0.5, 0.73, 2])])
    assert (report.verdict, report.checks[0].outputs[0].excused) == ("pass", 2)
    assert "rounding tie" in report.summary


def test_a_bug_in_a_model_of_another_converter_is_found_by_its_numbers(bench, monkeypatch):
    bench.export(network, IMAGE, IDS)
    with monkeypatch.context() as patch:
        mutate(patch, "tanh", BUGS["tanh"])
        bench.convert(options={"parity": "off"})
    culprit = bench.verify().culprit
    assert (culprit.op, culprit.source.line, culprit.exact) == ("tanh", line_of("tanh"), False)


def test_a_bug_in_a_model_of_another_converter_is_traced_into_its_loop(bench, monkeypatch):
    def stepped(x, count):
        return lax.fori_loop(0, count + 3, lambda _, h: squashed(h @ HIDDEN) + x, jnp.zeros_like(x))

    mutate(monkeypatch, "tanh", lambda _, x: apply(ops.Sin, x))  # which does not show on the first iteration, at 0
    bench.export(stepped, rand(2, 16), np.int32(2)).convert(options={"parity": "off"})
    culprit = bench.verify().culprit
    assert (culprit.op, culprit.source.line) == ("tanh", line_of("squashed"))
    assert culprit.inside.startswith("iteration 2 of the loop")


def test_the_failing_inputs_fail_again_as_a_sample(bench, monkeypatch):
    mutate(monkeypatch, "tanh", slightly_off)
    first = bench.export(lambda file: jnp.tanh(file), rand(5)).convert()
    [worst] = [check for check, _ in first.worst_outputs() if check.origin != "probe"]
    again = bench.convert(samples=[bench.file(bench.failing.read_bytes())])
    assert (again.checks[0].origin, again.checks[0].outputs) == ("user", worst.outputs)


def chaos(x):
    for _ in range(40):
        x = 4 * jnp.sin(x) + jnp.tanh(x)
    return x


def test_an_ill_conditioned_function_is_not_called_wrong(bench):
    report = bench.export(chaos, rand(64)).convert(samples=[bench.npz(x=rand(64))])
    assert (report.verdict, report.culprit.cause) == ("fail", "ill_conditioned")
    assert "JAX's own result changes" in report.summary


def test_rounding_that_builds_up_comes_with_a_tolerance_that_passes(bench, monkeypatch):
    def deep(x):
        for _ in range(60):
            x = jnp.sqrt(x * x + 1e-3)
        return x

    mutate(monkeypatch, "sqrt", lambda result, _: result * (1 + 1e-5))
    bench.export(deep, rand(8))
    report = bench.convert(options={"rtol": 1e-4})
    assert (report.verdict, report.culprit.cause) == ("fail", "rounding")
    passing = report.summary.partition("rtol=")[2].split()[0]
    assert bench.convert(options={"rtol": passing}).verdict == "pass"


def test_a_gross_error_where_jax_is_well_conditioned_is_not_called_rounding(bench):
    bench.export(lambda x: jnp.nan_to_num(jax.nn.softmax(x)), rand(2, 3)).convert(options={"parity": "off"})
    bench.export(lambda x: jnp.nan_to_num(jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True)), rand(2, 3))
    report = bench.verify()
    assert (report.verdict, "Rounding" in report.summary) == ("fail", False)


def test_a_tolerance_below_rounding_blames_no_op(bench):
    report = bench.export(lambda x: jnp.tanh(x @ HIDDEN), rand(8, 16)).convert(options={"rtol": 0})
    assert (report.verdict, report.culprit.cause) == ("fail", "rounding")


def test_a_model_that_loses_the_nan_of_a_sample(bench):
    samples = [bench.npz(x=np.float32([[1, np.nan, 3], [4, 5, 6]]))]
    bench.export(lambda x: jnp.nanmax(x, 1), rand(2, 3)).convert(options={"parity": "off"})
    report = bench.export(lambda x: x.max(1), rand(2, 3)).verify(samples=samples)
    assert (report.verdict, report.culprit.cause) == ("fail", "non_finite")
    assert "NaN or infinity arises" in report.summary
    assert bench.convert(samples=samples).verdict == "pass"


def test_the_signs_of_eigenvectors_are_explained(bench):
    def vectors(x):
        return jnp.linalg.eigh(x)[1]

    def settled(x):
        return vectors(x) * jnp.sign(vectors(x)[0])

    samples = [bench.npz(x=rand(12, 12))]
    bench.export(vectors, rand(12, 12))
    for report in (bench.convert(samples=samples), bench.verify(samples=samples)):
        assert (report.verdict, report.culprit.cause) == ("fail", "ambiguous")
        assert "eigenvectors" in report.summary
    assert bench.export(settled, rand(12, 12)).convert(samples=samples).verdict == "pass"


def test_an_expected_output_that_jax_does_not_give_is_named(bench):
    report = bench.export(lambda x: {"y": 2 * x}, rand(3)).convert(samples=[bench.npz(x=rand(3), expected_y=rand(3))])
    assert (report.verdict, report.culprit.cause) == ("fail", "expected_differs")
