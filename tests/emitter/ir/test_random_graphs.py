"""The simplifier and the analyses, against the evaluator."""

import os

import numpy as np
import pytest

from jax2tflite.emitter.ir import evaluate, ranges, walk
from jax2tflite.emitter.ir.value import WORKSPACE, Workspace
from tests.emitter.ir.graphs import graph

GRAPHS = int(os.environ.get("EXAMPLES", 15)) * 40


def as_written(seed):
    token = WORKSPACE.set(Workspace(lambda _: None))
    try:
        return graph(seed)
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
