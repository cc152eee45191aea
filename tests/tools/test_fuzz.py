import contextlib

import numpy as np
import pytest

from jax2tflite.emitter.ir import builder, ops
from jax2tflite.emitter.lowering import registry
from jax2tflite.schemas import Options
from tools.fuzz import campaign
from tools.fuzz.evaluation import Evaluation
from tools.fuzz.generation import generate
from tools.fuzz.judging import judge
from tools.fuzz.programs import PRELUDE, Program
from tools.fuzz.running import Runner

DIRECT = Options(backend="direct")
X = np.linspace(-2.9, 3.3, 32, dtype=np.float32).reshape(4, 8)


@pytest.fixture(scope="module")
def runner():
    with contextlib.closing(Runner(seconds=3)) as runner:
        yield runner


def of_x(*lines, x=X):
    return Program("\n".join(lines), {"x0": x.shape}, [{"x0": x}, {"x0": -x}])


def mutate(monkeypatch, op, lowering):
    monkeypatch.setitem(registry.RULES, op, registry.Rule(lowering, keywords=()))


def test_a_seed_decides_its_program():
    first, again, other = (str(generate(seed, [{"b": 3}, {"b": 1}], finite=True)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("seed", range(1, 6))
def test_the_run_op_by_op_agrees_with_jitted_jax(seed):
    program = generate(seed, [{}], finite=True)
    call = program.calls[0]
    for ours, theirs in zip(Evaluation(program, call).results, program.function(*call), strict=True):
        np.testing.assert_allclose(ours, np.asarray(theirs), rtol=1e-3, atol=1e-4, strict=True)


def test_a_mutant_is_found_among_right_programs_and_shrunk(runner, monkeypatch):
    mutate(monkeypatch, "floor", lambda x: builder.where(x < -2, x, ops.Floor(x)))
    guilty = of_x("v1 = jnp.tanh(x0) * 3 + x0", "v2 = abs(jnp.floor(v1) - x0)", "v3 = v2.sum(0)", "return (v1, v3)")
    programs = {1: of_x("v1 = x0 * x0", "return (v1,)"), 2: guilty}
    innocent, found = campaign.outcomes(programs, DIRECT, runner)
    assert (innocent.verdict.kind, found.verdict.kind) == ("right", "wrong")

    (smallest,) = campaign.shrunk(found, runner).programs.values()
    assert smallest.body == "v2 = jnp.floor(v1)\nreturn (v2,)"
    assert [[x.size for x in call] for call in smallest.calls] == [[1]]
    exec(PRELUDE + str(smallest), {})


def test_a_lost_nan_is_a_bug_under_the_default_numerics(runner, monkeypatch):
    mutate(monkeypatch, "floor", lambda x: builder.where(builder.equal(x, x), ops.Floor(x), 0))
    program = of_x("v1 = jnp.floor(x0)", "return (v1,)", x=np.float32([1.5, np.nan]))
    assert judge([program], DIRECT, runner)[0].kind == "wrong"


def test_an_error_of_the_compiler_is_pinned_on_its_program(runner, monkeypatch):
    mutate(monkeypatch, "floor", lambda x: 1 / 0)
    programs = {i: of_x(f"v1 = jnp.{name}(x0)", "return (v1,)") for i, name in enumerate(["abs", "floor", "ceil"])}
    verdicts = [each.verdict for each in campaign.outcomes(programs, DIRECT, runner)]
    assert [each.kind for each in verdicts] == ["right", "compiler error", "right"]
    assert "ZeroDivisionError" in verdicts[1].detail


def test_a_model_that_never_returns_is_a_verdict(runner):
    endless = of_x("v1 = lax.while_loop(lambda u: u.max() < 9, jnp.sin, x0)", "return (v1,)")
    (verdict,) = judge([endless], DIRECT, runner)
    assert verdict.kind == "crash" and "had not finished" in verdict.detail
    assert judge([of_x("v1 = -x0", "return (v1,)")], DIRECT, runner)[0].kind == "right"


def test_a_rounding_tie_is_no_bug(runner, monkeypatch):
    mutate(monkeypatch, "divide", lambda x, y: x / y * np.float32(1 - 2**-23))
    tie = of_x("v1 = jnp.floor(x0 / abs(x0))", "return (v1,)")
    assert judge([tie], DIRECT, runner)[0].kind == "ill-conditioned"
