"""What the graph itself shows to be unsafe in integers, however good the samples look."""

import math
from collections.abc import Mapping

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.quantize.graph import MOVES, Graph, Place, data_of, place_of, sizes_of, weights_of
from jax2tflite.emitter.tflite import Operator, shape_of, type_of

_SIZED = "Its range depends on a symbolic size, so no sample bounds it. `dims` pins the size."
_BOUNDED = ("TANH", "LOGISTIC", "SIN", "COS")
_ARITHMETIC = ("ADD", "SUB", "MUL", "DIV", "NEG", "SUM", "MEAN", "MINIMUM", "REAL", "IMAG", "CAST", "RFFT2D")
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
            if not graph.is_norm(op) and op.name not in _BOUNDED:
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
    found, squared = set[Place](), set[Place]()
    for place, op in reversed(graph.ops.items()):
        readers = [each for each in graph.readers[place] if _is_real(graph, place_of(each))]
        if readers and all(_squares(graph, each, place, squared) for each in readers):
            squared.add(place)
        is_wanted = any(each.name == "LOG" or place_of(each) in found for each in readers)
        if is_wanted and _is_real(graph, place) and _passes_on_small_numbers(graph, op, place in squared):
            found.add(place)
    return found


def _passes_on_small_numbers(graph: Graph, op: Operator, is_squared: bool) -> bool:
    if _activation(op):
        return False
    if op.kernel.is_layer:
        # Sums of both signs are not small by design, unless they are squared, as a transform's are.
        is_positive = (weights := weights_of(op)) and np.all(graph.constant(_place(op, weights)) >= 0)
        return bool(is_positive) or is_squared
    if op.name in ("MUL", "DIV") and len(_signals(graph, op)) > 1:
        return False
    return op.name in (*MOVES, *_ARITHMETIC, *_MAGNITUDES)


def _signals(graph: Graph, op: Operator) -> set[Place]:
    """Its computed operands, but for the factors with which a guard keeps `hypot`, a root or a logarithm in range."""
    return {x for x in graph.computed(op) if not (each := graph.writers.get(x)) or not _is_a_factor(graph, each)}


def _is_a_factor(graph: Graph, op: Operator) -> bool:
    """Whether it lies between constants: it chooses among them, or adds one to a ReLU6, or squares such a result."""
    if op.name == "ADD" and len(operands := graph.computed(op)) == 1 and (clamped := graph.writers.get(operands[0])):
        return _activation(clamped) == schema.ActivationFunctionType.RELU6
    return op.name in ("SELECT_V2", "SQUARE") and not _signals(graph, op)


def _activation(op: Operator) -> int:
    return getattr(op.options, "fusedActivationFunction", 0)


def _place(op: Operator, tensor: object) -> Place:
    return op.subgraph, op.raw.inputs[op.inputs.index(tensor)]


def _squares(graph: Graph, op: Operator, operand: Place, squared: set[Place]) -> bool:
    """Whether it takes the operand's magnitude, or is linear in it and has a result that is `squared`."""
    if op.name in _MAGNITUDES or (op.name == "MUL" and op.raw.inputs[0] == op.raw.inputs[1]):
        return True
    is_scaled = op.name in ("MUL", "DIV") and len(_signals(graph, op)) == 1
    is_linear = is_scaled or op.name in (*MOVES, "ADD", "SUB", "NEG") or (op.kernel.is_layer and data_of(op) == operand)
    return is_linear and place_of(op) in squared
