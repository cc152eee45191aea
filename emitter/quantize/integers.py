"""Makes operators compute on integers, with conversions where they meet floats."""

from collections.abc import Mapping

import numpy as np

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.quantize.editing import Editor, scaled_by
from jax2tflite.emitter.quantize.graph import MOVES, Graph, Place, bias_of, bias_position, data_of, is_plain_layer
from jax2tflite.emitter.quantize.plan import Method, Plan
from jax2tflite.emitter.quantize.rounding import Rounded, Rounder
from jax2tflite.emitter.quantize.scales import Scale, fixed_scale
from jax2tflite.emitter.quantize.weights import corrected_bias
from jax2tflite.emitter.tflite import ModelFile, Operator, elements, new_operator, type_code, type_of


def least_scales(graph: Graph, plan: Plan, scales: Mapping[Place, Scale]) -> dict[int, Array]:
    """A bias is counted in units of the input's scale times the weights'. Where weights are near zero, as in a channel
    that training has switched off, it would overflow. Such a channel gets a coarser scale."""
    found: dict[int, Array] = {}
    for place, op in graph.layers.items():
        if plan[place].method is Method.INTEGER and is_plain_layer(op) and (bias := bias_of(op)):
            least = np.abs(elements(graph.model, bias)) / (scales[data_of(op)].scale * 2**30)
            other = found.get(op.inputs[1].buffer, least)
            found[op.inputs[1].buffer] = np.maximum(least, other) if other.shape == least.shape else least
    return found


def convert(graph: Graph, plan: Plan, scales: Mapping[Place, Scale], rounder: Rounder, at_ports: bool) -> None:
    """Each tensor keeps its index for the form in which it is made. Its other form is a new tensor."""
    integer = {place for place, choice in plan.items() if choice.method is Method.INTEGER}
    made_so = integer | {place for place in graph.inputs if at_ports and place in scales}
    operands = {place: graph.floats(op) for place, op in graph.ops.items()}
    others: dict[Place, int] = {}

    def in_form(place: Place, as_integers: bool, reader: Operator | None) -> int:
        if (place in made_so) == as_integers:
            return place[1]
        if place not in others:
            edit = Editor(reader or next(x for x in graph.ops.values() if x.subgraph == place[0]))
            fields = scales[place].fields if as_integers else {"type": type_code(np.dtype(np.float32))}
            others[place] = edit.tensor(graph.tensor(place), "integers" if as_integers else "floats", **fields)
            name = "QUANTIZE" if as_integers else "DEQUANTIZE"
            position = edit.graph.operators.index(reader.raw) if reader else len(edit.graph.operators)
            edit.graph.operators.insert(position, new_operator(graph.model, name, [place[1]], [others[place]]))
        return others[place]

    results = [place for place in graph.outputs if type_of(graph.tensor(place)) == "float32"]
    for place, op in graph.ops.items():
        if place in integer:
            _round_constants(op, place, scales, rounder)
        for position, index in enumerate(op.raw.inputs):
            if (operand := (op.subgraph, index)) in operands[place] and not graph.tensor(operand).buffer:
                op.raw.inputs[position] = in_form(operand, place in integer, op)
    for place in made_so:
        vars(graph.tensor(place)).update(scales[place].fields)
    for place, op in graph.ops.items():
        if place in integer:
            _fit_kernel(op, scales[place])
    for main in graph.mains:
        outputs = graph.model.subgraphs[main].outputs
        outputs[:] = [in_form((main, i), at_ports, None) if (main, i) in results else i for i in outputs]
    if any(choice.method is Method.TRAINED for choice in plan.values()):
        _cancel_conversions(graph.model)


def _cancel_conversions(model: ModelFile) -> None:
    """Integers that become floats only to become integers again are read as they are, or rescaled in one scale."""
    graph = Graph(model)
    for place, op in graph.ops.items():
        earlier = graph.writers.get(data_of(op)) if op.name == "QUANTIZE" else None
        if earlier and earlier.name == "DEQUANTIZE":
            op.raw.inputs = list(earlier.raw.inputs)
            if Scale.of(op.inputs[0]) == Scale.of(op.outputs[0]):
                for reader in graph.readers[place]:
                    reader.raw.inputs = [op.raw.inputs[0] if i == place[1] else i for i in reader.raw.inputs]
                outputs = model.subgraphs[op.subgraph].outputs
                if place[1] in outputs and data_of(op) in graph.writers and op.raw.inputs[0] not in outputs:
                    outputs[outputs.index(place[1])] = op.raw.inputs[0]
    for subgraph in model.subgraphs:
        read = set(subgraph.outputs)
        for raw in subgraph.operators[::-1]:
            if read.isdisjoint(raw.outputs):
                subgraph.operators.remove(raw)
            else:
                read.update(raw.inputs)


def _fit_kernel(op: Operator, scale: Scale) -> None:
    if op.name in ("ADD", "SUB"):
        op.options.potScaleInt16 = False
    elif (demanded := fixed_scale(op, scale.dtype)) and demanded != scale:
        edit, final = Editor(op), op.raw.outputs[0]
        op.raw.outputs[0] = edit.tensor(op.outputs[0], "fixed", **demanded.fields)
        edit.after("QUANTIZE", [op.raw.outputs[0]], final)


def _round_constants(op: Operator, place: Place, scales: Mapping[Place, Scale], rounder: Rounder) -> None:
    edit, result = Editor(op), scales[place]
    if is_plain_layer(op):
        return _round_layer(op, rounder(place, 8), scales[data_of(op)])
    for position, constant in enumerate(op.inputs):
        if constant.buffer and type_of(constant) == "float32":
            data = elements(op.model, constant)
            if op.name == "BATCH_MATMUL":  # its kernel reads one scale
                scale = Scale(max(float(np.abs(data).max()), 1e-9) / 127, 0, "int8")
            else:
                scale = result if op.name in MOVES else Scale.covering(data.min(), data.max(), result.dtype)
            edit.read(position, edit.constant(constant, "integers", scale.stored(data), scaled_by(*scale[:2])))


def _round_layer(op: Operator, rounded: Rounded, data: Scale) -> None:
    edit, weights, units = Editor(op), op.inputs[1], rounded.scales.ravel() * np.float32(data.scale)
    if (bias := corrected_bias(op, rounded)) is not None:
        whole = np.rint(bias.astype(np.float64) / units).astype(np.int64 if data.dtype == "int16" else np.int32)
        edit.read(bias_position(op), edit.constant(weights, "bias", whole, scaled_by(units)))
    edit.read(1, edit.constant(weights, "int8", rounded.symmetric, scaled_by(rounded.scales, 0, op.kernel.output_axis)))
