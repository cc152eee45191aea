"""The ranges that fake quantization gives a model's tensors, which take the place of calibration on samples."""

from collections.abc import Container, Mapping, Sequence

import numpy as np

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.quantize.calibration import Distribution
from jax2tflite.emitter.quantize.graph import MOVES, Graph, Place, data_of, place_of
from jax2tflite.emitter.quantize.plan import Method, Plan, Planner
from jax2tflite.emitter.quantize.scales import Scale
from jax2tflite.emitter.tflite import Operator, elements, size_of, text_of, type_of
from jax2tflite.schemas import InvalidSamples

Range = tuple[float, float]
_SELECTING = MOVES - {"AVERAGE_POOL_2D", "RESIZE_BILINEAR"} | {"RELU", "RELU6"}
"""Clipping the operands of these ops is the same as clipping their results."""
_BOUNDED = {"TANH": (-1.0, 1.0), "LOGISTIC": (0.0, 1.0), "SOFTMAX": (0.0, 1.0), "RELU6": (0.0, 6.0)}
_FUNCTIONS = ("ADD", "SUB", "MUL", "NEG", "ABS", "SQUARE", "MAXIMUM", "MINIMUM", "RELU", "RELU6", "TANH", "LOGISTIC")
"""Continuous elementwise ops, whose `numpy` takes only the operands."""
_GRID = 1021
_NO_RANGE = "Training gave one of its tensors no range. Samples would, and let it compute on integers."


def completed(
    planner: Planner, plan: Plan, places: Sequence[Place], sampled: Mapping[Place, Distribution], bare: Container[int]
) -> dict[Place, Distribution]:
    """A trained range comes before the `sampled` one, and that before a range that is only implied.

    In the `bare` subgraphs, which have no samples, an op between two layers stays in float if it lacks a range, as it
    was in training. A layer or an integer port that lacks one is refused.
    """
    graph = planner.graph
    trained = _as_written(graph) | _as_read(graph)
    implied = _implied(graph, trained) if bare else {}
    found = dict(sampled)
    for op in graph.ops.values():
        if op.name in ("QUANTIZE", "DEQUANTIZE") and "int16" in map(type_of, op.inputs + op.outputs):
            planner.widen(side := data_of(op) if op.name == "QUANTIZE" else place_of(op))
            planner.wide_ports.add(side)
    for place in places:
        if known := trained.get(place) or (implied.get(place) if place[0] in bare else None):
            found[place] = _uniform(*known)
        elif place[0] in bare:
            ops = [x for x in (graph.writers.get(place), *graph.readers[place]) if x]
            ops = [x for x in ops if plan[place_of(x)].method is Method.INTEGER]
            if place in planner.port_types or any(op.kernel.is_layer for op in ops):
                raise InvalidSamples(
                    f"Fake quantization gives no range for {_described(graph, place)}. Quantize that tensor in "
                    "training too, or send .npz files of typical inputs as `samples`, which supply the missing ranges."
                )
            planner.kept_float.update({place_of(x): _NO_RANGE for x in ops if place_of(x) not in planner.kept_float})
    return found


def _described(graph: Graph, place: Place) -> str:
    if op := graph.writers.get(place):
        return f"the result of {op.name} at {op.source}"
    return f"the input {text_of(graph.tensor(place).name)}"


def _uniform(low: float, high: float) -> Distribution:
    found = Distribution()
    found.add(np.linspace(low, high, 301, dtype=np.float32)[:, None], 1, np.random.default_rng(0))
    return found


def _limits(tensor: object) -> Range:
    scale = Scale.of(tensor)
    limits = np.iinfo(scale.dtype)
    return (limits.min - scale.zero_point) * scale.scale, (limits.max - scale.zero_point) * scale.scale


def _hull(ranges: Sequence[Range]) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _as_read(graph: Graph) -> dict[Place, Range]:
    """For each tensor that is clipped on every path, the range beyond which its values make no difference."""
    found: dict[Place, Range] = {}

    def kept_by(op: Operator) -> Range | None:
        if op.name == "QUANTIZE":
            return _limits(op.outputs[0])
        if not (result := found.get(place_of(op))) or op.name in _SELECTING:
            return result
        match op.name, graph.constants(op):
            case "ADD", [shift]:
                return result[0] - float(shift.max()), result[1] - float(shift.min())
            case "MUL", [factor] if factor.size == 1 and factor.item() > 0:
                return result[0] / factor.item(), result[1] / factor.item()
        return None

    for place in [*reversed(graph.ops), *graph.inputs]:
        ranges = [kept_by(op) for op in graph.readers[place]]
        if ranges and all(ranges) and place not in graph.outputs:
            found[place] = _hull(list(filter(None, ranges)))
    return found


def _as_written(graph: Graph) -> dict[Place, Range]:
    """The ranges of the fake quantizations' results, and of their copies."""
    found: dict[Place, Range] = {}
    for place, op in graph.ops.items():
        if op.name == "DEQUANTIZE":
            found[place] = _limits(op.inputs[0])
        elif op.name in MOVES and graph.computed(op) and (bounds := _bounds(graph, op, found)):
            found[place] = bounds
    return found


def _implied(graph: Graph, trained: Mapping[Place, Range]) -> dict[Place, Range]:
    """Carries the ranges forward through the ops whose bounds are tight, which those of layers and norms are not.

    A function of one tensor, such as an activation made of several ops, is evaluated over that tensor's range.
    """
    found, curves = dict(trained), dict[Place, tuple[Place, Array]]()
    for place, op in (pair for pair in graph.ops.items() if pair[0] not in trained):
        operands = {x: curves.get(x) or (x, np.linspace(*found[x], _GRID)) for x in graph.computed(op) if x in found}
        sources = {source for source, _ in operands.values()}
        is_function = op.name in _FUNCTIONS and all(x in operands or _is_scalar(graph, x) for x in graph.floats(op))
        if is_function and len(sources) == 1 and op.kernel.op and not getattr(op.options, "fusedActivationFunction", 0):
            arrays = (
                operands[x][1] if x in operands else elements(op.model, graph.tensor(x)) for x in graph.floats(op)
            )
            curves[place] = sources.pop(), (curve := op.kernel.op.numpy(*map(np.ravel, arrays)))
            found[place] = float(curve.min()), float(curve.max())
        elif bounds := _bounds(graph, op, found):
            found[place] = bounds
    return found


def _is_scalar(graph: Graph, place: Place) -> bool:
    return bool(graph.tensor(place).buffer) and size_of(graph.tensor(place)) == 1


def _bounds(graph: Graph, op: Operator, known: Mapping[Place, Range]) -> Range | None:
    if op.name in _BOUNDED:
        return _BOUNDED[op.name]
    if op.kernel.is_layer or not all(place in known for place in graph.computed(op)):
        return None
    constants = iter((float(x.min()), float(x.max())) for x in graph.constants(op))
    operands = [next(constants) if graph.tensor(place).buffer else known[place] for place in graph.floats(op)]
    if operands and (op.name in MOVES or op.name in ("MEAN", "RELU")):
        return _hull(operands)
    if len(operands) == 2 and (op.name in ("ADD", "SUB") or (op.name == "MUL" and len(graph.computed(op)) == 1)):
        corners = {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply}[op.name].outer(*operands)
        return float(corners.min()), float(corners.max())
    return None
