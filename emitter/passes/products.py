"""Chooses the kernel for each product with weights."""

from __future__ import annotations

import numpy as np

from jax2tflite.emitter.ir import builder as b
from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dtypes import F32
from jax2tflite.emitter.ir.graph import Value, constant, make
from jax2tflite.emitter.ir.rewrite import Program, Uses, rewrite


def is_float_product(node: Value) -> bool:
    """One that reads neither operand transposed."""
    return node.op == "matmul" and node.dtype == F32 and not node.attrs


def choose_products(program: Program) -> Program:
    """A product with constant weights becomes `dense`, unless the file already holds them the other way round."""
    stored = {x for node in program.values() if node.op != "matmul" for x in node.inputs if x.is_constant}

    def with_weights(node: Value, _: Uses) -> Value | None:
        if not is_float_product(node):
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
