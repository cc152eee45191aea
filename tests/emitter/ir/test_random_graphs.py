"""The simplifier and the analyses, against the evaluator."""

import os

import numpy as np
import pytest

from jax2tflite.emitter.ir import F32, Analysis, Program, evaluate, ops, ranges, walk
from jax2tflite.emitter.ir.value import WORKSPACE, Workspace
from tests.emitter.ir.graphs import FLOATS, graph

GRAPHS = int(os.environ.get("EXAMPLES", 15)) * 40


def as_written(seed, *floats):
    token = WORKSPACE.set(Workspace(lambda _: None))
    try:
        return graph(seed, *floats)
    finally:
        WORKSPACE.reset(token)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_simplification_changes_no_result():
    saved = 0
    for seed in range(GRAPHS):
        plain, simple = as_written(seed), graph(seed)
        saved += len(walk(plain[0])) - len(walk(simple[0]))
        for step, (want, got) in enumerate(zip(evaluate(*plain), evaluate(*simple))):
            np.testing.assert_array_equal(got, want, f"seed {seed}, step {step}: {plain[0][step]}", strict=True)
    assert saved > GRAPHS


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_element_is_within_its_bounds():
    narrowed = 0
    for seed in range(GRAPHS):
        values, given = as_written(seed)
        for x, array in zip(values, evaluate(values, given)):
            if x.is_discrete:
                low, high = ranges.bounds(x)
                assert low <= array.min() and array.max() <= high, f"seed {seed}: {x}"
                narrowed += x.dtype.kind != "b" and high - low < 255
    assert narrowed > GRAPHS


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("is_finite", [False, True])
def test_every_float_is_within_its_facts(is_finite):
    proved = 0
    for seed in range(GRAPHS):
        values, given = as_written(seed, *([[x for x in FLOATS if abs(x) < 10]] if is_finite else []))
        nodes = [x for x in walk(values) if x.dtype == F32]
        arrays = dict(zip(nodes, evaluate(nodes, given)))
        results = {str(i): x for i, x in enumerate(values) if x.dtype != F32 or np.isfinite(arrays[x]).all()}
        if is_finite and any(overflowed(x, arrays) for x in nodes):
            continue
        program = Program({}, results, is_finite=is_finite)
        facts = Analysis(program)
        for x in (x for x in program.values if x.dtype == F32):
            array, said = arrays[x][~np.isnan(arrays[x])], facts(x)
            assert np.all((said.low <= array) & (array <= said.high)), f"seed {seed}: {x} {said}"
            assert said.may_be_nan or array.size == x.size, f"seed {seed}: {x} {said}"
            assert said.may_be_zero or array.all(), f"seed {seed}: {x} {said}"
            proved += said.is_finite and not x.is_constant
    assert proved > GRAPHS / 2


def overflowed(x, arrays):
    finite = [np.isfinite(arrays[y]) & (arrays[y] != 0) for y in x.inputs] if isinstance(x, ops.Arithmetic) else [False]
    return np.any(np.isinf(arrays[x]) & finite[0] & finite[-1])
