import jax
import numpy as np
import pytest

from tests.support import BACKENDS, BUILTINS, rand

both = pytest.mark.parametrize("backend", BACKENDS)
XNNPACK_NEVER_TAKES = {"BROADCAST_TO", "TILE", "SELECT_V2", "PADV2", "GATHER", "CAST"}


def linen(module, *args):
    """The module as a function, with every variable random and positive."""
    shapes = jax.eval_shape(module.init, jax.random.key(0), *args)
    leaves, tree = jax.tree.flatten(shapes)
    variables = tree.unflatten(0.05 + 0.2 * np.abs(rand(*leaf.shape, seed=i)) for i, leaf in enumerate(leaves))
    return lambda *xs: module.apply(variables, *xs)


def pixels(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.int32)


def of_pixels(function):
    """The function behind a CAST and a MUL. Its operand is then provably finite, so its kernels need no guards."""
    return lambda x: function(x.astype(np.float32) * (1 / 256))


def result_shapes(model, *names):
    """The shape that each of these builtins gives, or that every op does."""
    codes = model.unpacked.operatorCodes
    return [
        tuple(map(int, () if (shape := graph.tensors[op.outputs[0]].shape) is None else shape))
        for graph in model.unpacked.subgraphs
        for op in graph.operators or ()
        if not names or BUILTINS[codes[op.opcodeIndex].builtinCode] in names
    ]


def largest_result(model):
    return max(map(np.prod, result_shapes(model)))
