"""Chooses the kernel and the operand order for each matrix product."""

from __future__ import annotations

import numpy as np

from emitter.ir import builder as b
from emitter.ir import dims
from emitter.ir.dtypes import F32
from emitter.ir.graph import Value, constant, make
from emitter.ir.rewrite import Program, Uses, rebuild, rewrite


def choose_products(program: Program) -> Program:
    """A product with constant weights becomes `dense`, unless the file already holds them the other way round."""
    stored = {x for node in program.values() if node.op != "matmul" for x in node.inputs if x.is_constant}

    def with_weights(node: Value, _: Uses) -> Value | None:
        if node.op != "matmul" or node.dtype != F32 or node.attrs:
            return None
        x, y = node.inputs
        if _is_weights(x) and not y.is_constant:
            return b.swap_last(b.matmul(b.swap_last(y), b.swap_last(x)))
        if not _is_weights(y):
            return None
        matrix = b.reshape(y, y.shape[-2:])
        if matrix in stored and b.swap_last(matrix) not in stored and not matrix.is_small:
            return None
        stored.add(b.swap_last(matrix))
        return make("dense", x, b.swap_last(matrix), constant(np.zeros(y.shape[-1], F32)))

    return rewrite(program, with_weights)


def _is_weights(x: Value) -> bool:
    return x.is_constant and dims.product(x.shape[:-2]) == 1


def _is_flipped(x: Value) -> bool:
    """Whether a transpose has made the contiguous axis the last but one."""
    return x.op == "transpose" and x.attrs["order"][-2] == x.rank - 1


def _roughly(x: Value) -> int:
    return int(dims.evaluate(x.size, dict.fromkeys(dims.variables(x.size), 128)))


def smaller_operand_last(node: Value, _: Uses) -> Value | None:
    """`einsum` computes attention's weights @ values as (values' @ weights')'. That transposes the larger one."""
    if node.op != "matmul" or node.dtype != F32 or node.attrs:
        return None
    x, y = node.inputs
    is_swapped = y.op == "transpose" and b.swap_last(y) is y.inputs[0]
    if is_swapped and not x.is_constant and (_is_flipped(x) or _roughly(y) > _roughly(x)):
        return b.swap_last(b.matmul(b.swap_last(y), b.swap_last(x)))
    return None


def transposed_operand(node: Value, _: Uses) -> Value | None:
    """The kernel reads its right operand either way round, which leaves at most a transpose that moves whole rows."""
    if node.op != "matmul" or node.dtype != F32 or node.attrs or not _is_flipped(y := node.inputs[1]):
        return None
    return rebuild(node, [node.inputs[0], b.swap_last(y)], transpose_y=True)
