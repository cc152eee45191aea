"""Finds the inputs of a chat model that count its tokens, as the `cache_index` of each Flax attention layer does.

LiteRT-LM pads a prefill and may rewind a conversation, so a stored count would go wrong. But a count that starts at
zero and grows by the number of tokens is the first token's position, which the runtime gives with each call.
"""

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry, Port
from jax2tflite.emitter.ir import Dim, Value, dims, dtypes, evaluate, ops, walk


def counters_of(entry: Entry) -> dict[Port, Port]:
    """Each input that is proved to come back with the number of tokens added, and the output that holds it."""
    inputs, outputs = ([x for x in side if dtypes.is_integer(x.dtype)] for side in (entry.inputs, entry.outputs))
    ports = {entry.program.inputs[x.name]: x for x in inputs}
    updates = {}
    for output in outputs:
        read = [x for x in walk([entry.program.outputs[output.name]]) if isinstance(x, ops.Input)]
        if len(read) == 1 and (port := ports.get(read[0])) and (port.shape, port.dtype) == (output.shape, output.dtype):
            updates[port] = output
    # The tokens are among the other inputs.
    lengths = {x.shape[-1] if x.shape else 1 for x in inputs if x not in updates and len(x.shape) <= 2}
    return {
        port: output
        for port, output in updates.items()
        if any(_adds(entry.program.inputs[port.name], entry.program.outputs[output.name], n) for n in lengths)
    }


def _adds(x: Value, result: Value, length: Dim) -> bool:
    """Whether `result` is `p + length` wherever `x` is filled with one number `p`.

    If the result is affine in `p` and in a symbolic length, three points prove it.
    """
    nodes = walk([result])
    if not dims.is_static(x.shape) or (x.size > 1 and x.size == length):  # it may be a position for each token
        return False
    if not all(node is x or _is_affine(node, length) for node in nodes):
        return False
    for p, t in ((0, 1), (1, 1), (0, 2)):
        count = t if dims.is_symbolic(length) else length
        given = {node: np.full(node.shape, count, node.dtype) for node in nodes if isinstance(node, ops.Sizes)}
        if np.any(evaluate([result], given | {x: np.full(x.shape, p, x.dtype)})[0] != p + count):
            return False
    return True


def _is_affine(node: Value, length: Dim) -> bool:
    if not dtypes.is_integer(node.dtype) or not dims.is_static(node.shape):
        return False
    match node:
        case ops.Movement():
            return all(x.is_constant for x in node.inputs[len(node.sources) :])
        case ops.Sizes(sizes):
            return set(sizes) == {length}
        case ops.Cast():
            return dtypes.bits(node.dtype) >= 32
    return node.is_constant or isinstance(node, ops.Add | ops.Sub)
