"""Chooses the kernel for each product with weights."""

import numpy as np

from jax2tflite.emitter.ir import F32, Program, Rules, Value, b, constant, dims, rule
from jax2tflite.emitter.ir.ops import Dense, Matmul


def select_dense(program: Program) -> Program:
    """A product with constant weights becomes `Dense`, unless that would store a second, transposed copy of them."""
    stored = {x for node in program.values if not isinstance(node, Matmul) for x in node.inputs if x.is_constant}
    return Rules(_with_weights)(program, stored=stored)


def is_weights(x: Value) -> bool:
    return x.is_constant and dims.product(x.shape[:-2]) == 1


def dense(x: Value, weights: Value) -> Value:
    """x @ weights.T"""
    return Dense(x, b.reshape(weights, weights.shape[-2:]), constant(np.zeros(weights.shape[-2], F32)))


@rule
def _with_weights(node: Matmul, *, stored: set[Value]) -> Value | None:
    x, y = node.inputs
    if is_weights(x) and not y.is_constant:
        return b.swap_last(b.matmul(b.swap_last(y), b.swap_last(x)))
    if not is_weights(y):
        return None
    matrix = b.reshape(y, y.shape[-2:])
    if matrix in stored and b.swap_last(matrix) not in stored and not matrix.is_small:
        return None
    stored.add(b.swap_last(matrix))
    return dense(x, b.swap_last(matrix))
