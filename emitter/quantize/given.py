"""Takes over the quantization that a model has from training."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter import targets
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.ir.grids import is_from_integers
from jax2tflite.emitter.quantize.building import build
from jax2tflite.emitter.quantize.editing import Editor, copy_of, elements, scaled_by
from jax2tflite.emitter.quantize.graph import Graph, Place, place_of, size_of, weights_of
from jax2tflite.emitter.quantize.plan import Choice, Method
from jax2tflite.emitter.quantize.rounding import Rounder, own_steps_of
from jax2tflite.emitter.quantize.scales import Scale
from jax2tflite.emitter.tflite import ModelFile, Operator, operators, type_of
from jax2tflite.schemas import Options

_ELEMENTWISE = {
    **{"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply, "DIV": np.divide, "ROUND": np.rint, "FLOOR": np.floor},
    **{"MAXIMUM": np.maximum, "MINIMUM": np.minimum, "RELU": lambda x: np.maximum(x, 0)},
}
_ROUNDING = ("ROUND", "FLOOR")
_LONGEST_CHAIN = 16
_FEW = 1 << 14
_CAST = (
    "Some integer weights have no single scale for each channel, so they are cast on every call, which is slow. "
    "quantize=int8_weights or int4_weights stores them in a form that the kernels read."
)


def with_integer_weights(model: ModelFile, options: Options) -> tuple[ModelFile, list[str]]:
    """For a float model: weights that were integers with scales are stored so again, and widened once, as it loads.

    Also returns notes on those that cannot be.
    """
    notes = [_CAST] if any(map(_casts_weights, operators(model))) else []
    if not any(is_from_integers(x) and x.dtype == np.float32 for x in model.buffers.contents):
        return model, notes
    graph, target = Graph(model), targets.named(options.target)
    rounder, plan = Rounder(graph, {}, lambda _: None), dict.fromkeys(graph.ops, Choice(Method.FLOAT))
    for place, op in graph.layers.items():
        if not is_from_integers(model.buffers.contents[weights_of(op).buffer]):
            continue
        if not (target.widens_weights and target.mixes_types):
            why = f"{target.title} does not widen integer weights, so they are stored as floats."
            return model, [f"{why} quantize=int8 keeps them as they were."]
        data, steps = elements(model, weights_of(op)), own_steps_of(op)
        if steps is not None and (data / steps).max() < 127.5:
            plan[place] = Choice(Method.TABLE if op.name == "GATHER" else Method.STORED)
    return build(model, plan, rounder, options, {}), notes


def _casts_weights(op: Operator) -> bool:
    if op.name != "CAST" or not (integers := op.inputs[0]).buffer:
        return False
    return type_of(integers) in ("int8", "uint8") and size_of(integers) > _FEW


def with_real_quantization(original: ModelFile) -> ModelFile:
    """A chain of ops that only rounds a tensor to 8 bits and back becomes QUANTIZE and DEQUANTIZE, with its scale.

    It is known by what it computes, since each library spells it another way.
    """
    if not any(op.name in _ROUNDING for op in operators(original)):
        return original
    graph, inside = Graph(model := copy_of(original)), set[Place]()
    for start in [*graph.inputs, *(place for place in graph.ops if place[0] in graph.mains)]:
        chain = [] if start in inside else _chain(graph, start)
        while any(op.name in _ROUNDING for op in chain):
            if _is_closed(graph, chain) and (scale := _scale_of(graph, start, chain)):
                inside.update(map(place_of, chain[:-1]))
                _replace(graph, start, chain, scale)
                break
            chain.pop()
    return model


def _chain(graph: Graph, start: Place) -> list[Operator]:
    """The first ops that compute from it alone, element by element."""
    known, chain = {start}, list[Operator]()
    pending = list(graph.readers[start])
    while pending and len(chain) < _LONGEST_CHAIN:
        op = pending.pop(0)
        is_plain = op.name in _ELEMENTWISE and all(size_of(x) == 1 for x in op.inputs if x.buffer)
        if (
            is_plain
            and type_of(op.outputs[0]) == "float32"
            and known.issuperset(graph.computed(op))
            and op not in chain
        ):
            chain.append(op)
            known.add(place_of(op))
            pending += graph.readers[place_of(op)]
    return chain


def _is_closed(graph: Graph, chain: list[Operator]) -> bool:
    """Whether nothing else reads what it computes on the way."""
    return all(x not in graph.outputs and set(graph.readers[x]) <= set(chain) for x in map(place_of, chain[:-1]))


def _scale_of(graph: Graph, start: Place, chain: list[Operator]) -> Scale | None:
    def result(x: Array) -> Array:
        values = {start: x}
        for op in chain:
            operands = (values[at] if at in values else graph.constant(at).item() for at in graph.floats(op))
            values[place_of(op)] = _activated(_ELEMENTWISE[op.name](*operands), op)  # type: ignore[operator]
        return values[place_of(chain[-1])]

    with np.errstate(all="ignore"):
        low, high = result(np.array([-1e6, 1e6]))
        for count in (255, 254):  # from -128 or from -127
            step = (high - low) / count
            if low <= 0 <= high and 0 < step < np.inf and abs(low / step - round(low / step)) < 0.01:
                levels = low + step * np.arange(-2, count + 3)
                wanted = np.clip(levels, low, high)
                if all(np.abs(result(levels + step * x) - wanted).max() < 0.01 * step for x in (-0.45, 0, 0.45)):
                    return Scale(float(np.float32(step)), 127 - round(high / step), "int8")
    return None


def _activated(x: Array, op: Operator) -> Array:
    kinds = schema.ActivationFunctionType
    bounds = {kinds.RELU: (0, np.inf), kinds.RELU6: (0, 6), kinds.RELU_N1_TO_1: (-1, 1)}
    return np.clip(x, *bounds.get(getattr(op.options, "fusedActivationFunction", 0), (-np.inf, np.inf)))


def _replace(graph: Graph, start: Place, chain: list[Operator], scale: Scale) -> None:
    edit, end = Editor(chain[-1]), chain[-1].raw.outputs[0]
    fields = {"type": schema.TensorType.INT8, "quantization": scaled_by(scale.step, scale.zero)}
    integers = edit.tensor(chain[-1].outputs[0], "trained", **fields)
    edit.before("QUANTIZE", [start[1]], integers)
    edit.before("DEQUANTIZE", [integers], end)
    for op in chain:
        edit.graph.operators.remove(op.raw)
