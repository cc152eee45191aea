"""What the graph itself shows to be unsafe in integers, however good the samples look."""

import math
from collections.abc import Mapping

import numpy as np

from jax2tflite.emitter.quantize.graph import MOVES, Graph, Place, data_of, place_of, sizes_of, weights_of
from jax2tflite.emitter.tflite import Operator, shape_of, type_of

_SIZED = "Its range depends on a symbolic size, so no sample bounds it. `dims` pins the size."
_BOUNDED = ("TANH", "LOGISTIC", "SIN", "COS")
_ARITHMETIC = ("ADD", "SUB", "MUL", "DIV", "SUM", "MEAN", "MAXIMUM", "MINIMUM", "REAL", "IMAG", "CAST", "RFFT2D")
_MAGNITUDES = ("SQUARE", "SQRT", "ABS")


def unbounded(graph: Graph, inputs: Mapping[Place, str]) -> dict[Place, str]:
    """The ops that meet numbers whose range the samples do not show, and why. `inputs` are known to hold such numbers.

    The doubt is handed on up to a norm, or a function with bounds of its own.
    """
    doubts, found, sizes = dict(inputs), {}, set[Place]()
    for place, op in graph.ops.items():
        operands = [(op.subgraph, i) for i in op.raw.inputs]
        if type_of(op.outputs[0]) != "float32" and (op.name == "SHAPE" or not sizes.isdisjoint(_counted(op, operands))):
            sizes.add(place)
        is_sized = _sums_a_symbolic_axis(graph, op) or (op.name == "CAST" and operands[0] in sizes)
        if reason := _SIZED if is_sized else next((doubts[x] for x in operands if x in doubts), ""):
            found[place] = reason
            is_norm = op.name == "MUL" and any(graph.writers[x].name == "RSQRT" for x in operands if x in graph.writers)
            if not is_norm and op.name not in _BOUNDED:
                doubts.update(((op.subgraph, i), reason) for i in op.raw.outputs if _is_real(graph, (op.subgraph, i)))
    return found


def _is_real(graph: Graph, place: Place) -> bool:
    return type_of(graph.tensor(place)).startswith(("float", "complex"))


def _counted(op: Operator, operands: list[Place]) -> list[Place]:
    """Those whose numbers reach the result, as a shape's do not. A comparison's result is 0 or 1 at any size."""
    if type_of(op.outputs[0]) == "bool":
        return []
    return operands[:1] if op.name in MOVES - {"CONCATENATION", "SELECT_V2", "MAXIMUM"} else operands


def _sums_a_symbolic_axis(graph: Graph, op: Operator) -> bool:
    sizes = sizes_of(op.inputs[0]) if op.inputs else ()
    if op.name in ("SOFTMAX", "LOG_SOFTMAX", "BATCH_MATMUL"):
        return sizes[-2 if getattr(op.options, "adjX", False) else -1] < 0
    if op.name == "SCATTER_ND":
        return -1 in sizes
    return any(sizes[axis] < 0 for axis in graph.reduced_axes(op) or ())


def overflows(graph: Graph, op: Operator, integer: str) -> bool:
    """Whether the kernel's sum, of 32 bits, may not hold all that it adds up."""
    if op.name == "AVERAGE_POOL_2D":
        count = op.options.filterHeight * op.options.filterWidth
    else:
        count = math.prod(shape_of(op.inputs[0])[axis] for axis in graph.reduced_axes(op) or ())
    return count * (2**15 if integer == "int16" else 2**8) >= 2**31


def before_a_logarithm(graph: Graph) -> set[Place]:
    """The ops that make a logarithm's operand, back to the last activation or norm: a spectrum and its mel bands, say.

    The logarithm magnifies the least of those numbers, which even steps round away.
    """
    found = set[Place]()
    for place, op in reversed(graph.ops.items()):
        is_wanted = any(each.name == "LOG" or place_of(each) in found for each in graph.readers[place])
        if is_wanted and _is_real(graph, place) and _passes_on_small_numbers(graph, op):
            found.add(place)
    return found


def _passes_on_small_numbers(graph: Graph, op: Operator) -> bool:
    if getattr(op.options, "fusedActivationFunction", 0):
        return False
    if op.kernel.is_layer:
        # Sums of both signs are not small by design, unless they are squared, as a transform's are.
        is_positive = (weights := weights_of(op)) and np.all(graph.constant(_place(op, weights)) >= 0)
        return bool(is_positive) or _is_squared(graph, place_of(op))
    if op.name in ("MUL", "DIV") and len(set(graph.computed(op))) > 1:
        return False
    return op.name in (*MOVES, *_ARITHMETIC, *_MAGNITUDES)


def _place(op: Operator, tensor: object) -> Place:
    return op.subgraph, op.raw.inputs[op.inputs.index(tensor)]


def _is_squared(graph: Graph, place: Place) -> bool:
    def squares(op: Operator) -> bool:
        is_linear = op.name in MOVES or (op.kernel.is_layer and data_of(op) == place) or op.name in ("ADD", "SUB")
        is_square = op.name in _MAGNITUDES or (op.name == "MUL" and op.raw.inputs[0] == op.raw.inputs[1])
        return is_square or (is_linear and _is_squared(graph, place_of(op)))

    return all(map(squares, graph.readers[place]))
