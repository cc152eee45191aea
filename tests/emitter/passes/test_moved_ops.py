"""Slices and transposes move through the graph. The rewrites must terminate, and leave them in carrier types."""

import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.support import check, rand


@pytest.mark.parametrize("dtype", [np.float16, np.complex64])
@pytest.mark.parametrize("function", [lambda x: jnp.exp(x)[1:], lambda x: (x + x).T])
def test_moved_ops_stay_in_carrier_types(function, dtype):
    model = check(function, rand(3, 4, dtype=dtype))
    graph = model.unpacked.subgraphs[0]
    moves = [op for op, name in zip(graph.operators, model.ops) if name in ("SLICE", "TRANSPOSE")]
    assert {graph.tensors[op.inputs[0]].type for op in moves} == {schema.TensorType.FLOAT32}


def test_an_input_meets_its_own_transpose():
    assert check(lambda x: x + x.T, rand(3, 3)).counts["TRANSPOSE"] == 1
