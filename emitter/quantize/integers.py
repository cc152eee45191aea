"""Makes operators compute on integers, with conversions where they meet floats."""

from collections.abc import Mapping

import numpy as np

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.quantize.editing import Editor, scaled_by
from jax2tflite.emitter.quantize.graph import MOVES, Graph, Place, bias_of, bias_position, data_of, is_plain_layer
from jax2tflite.emitter.quantize.islands import THROUGH_FLOATS
from jax2tflite.emitter.quantize.plan import Method, Plan
from jax2tflite.emitter.quantize.rounding import Rounded, Rounder
from jax2tflite.emitter.quantize.scales import Form, Scale, Scales, fixed_scale
from jax2tflite.emitter.quantize.weights import corrected_bias
from jax2tflite.emitter.tflite import ModelFile, Operator, elements, new_operator, type_code, type_of


def least_scales(graph: Graph, plan: Plan, scales: Scales) -> dict[int, Array]:
    """A bias is counted in units of the input's scale times the weights'. Where weights are near zero, as in a channel
    that training has switched off, it would overflow. Such a channel gets a coarser scale."""
    found: dict[int, Array] = {}
    for place, op in graph.layers.items():
        if plan[place].method is Method.INTEGER and is_plain_layer(op) and (bias := bias_of(op)):
            data = scales[data_of(op), plan[place].dtype]
            least = np.abs(elements(graph.model, bias)) / (data.scale * 2**30)
            other = found.get(op.inputs[1].buffer, least)
            found[op.inputs[1].buffer] = np.maximum(least, other) if other.shape == least.shape else least
    return found


def convert(graph: Graph, plan: Plan, scales: Scales, rounder: Rounder, port_types: Mapping[Place, str]) -> None:
    """Each tensor keeps its index for the type in which it is made. In another type it is a new tensor."""
    made = {place: dtype for place, dtype in port_types.items() if place in graph.inputs}
    made |= {place: choice.dtype for place, choice in plan.items() if (place, choice.dtype) in scales}
    operands = {place: graph.floats(op) for place, op in graph.ops.items()}
    others: dict[Form, int] = {}

    def in_type(place: Place, dtype: str, reader: Operator | None) -> int:
        """An empty `dtype` stands for float."""
        if made.get(place, "") == dtype:
            return place[1]
        if (form := (place, dtype)) not in others:
            edit = Editor(reader or next(x for x in graph.ops.values() if x.subgraph == place[0]))
            fields = scales[form].fields if dtype else {"type": type_code(np.dtype(np.float32))}
            others[form] = edit.tensor(graph.tensor(place), dtype or "floats", **fields)
            name = "QUANTIZE" if dtype else "DEQUANTIZE"
            position = edit.graph.operators.index(reader.raw) if reader else len(edit.graph.operators)
            edit.graph.operators.insert(position, new_operator(graph.model, name, [place[1]], [others[form]]))
        return others[form]

    results = [place for place in graph.outputs if type_of(graph.tensor(place)) == "float32"]
    for place, op in graph.ops.items():
        if place in made:
            _round_constants(op, (place, made[place]), scales, rounder)
        for position, index in enumerate(op.raw.inputs):
            if (operand := (op.subgraph, index)) in operands[place] and not graph.tensor(operand).buffer:
                op.raw.inputs[position] = in_type(operand, plan[place].dtype, op)
    for form in made.items():
        vars(graph.tensor(form[0])).update(scales[form].fields)
    for place, op in graph.ops.items():
        if place in made:
            _fit_kernel(op, scales[place, made[place]])
        if plan[place].reason == THROUGH_FLOATS:
            _through_floats(op)
    for main in graph.mains:
        outputs = graph.model.subgraphs[main].outputs
        places = [(main, i) for i in outputs]
        outputs[:] = [in_type(x, port_types.get(x, ""), None) if x in results else x[1] for x in places]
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


def _through_floats(op: Operator) -> None:
    edit, (given,), (final,) = Editor(op), op.raw.inputs, op.raw.outputs
    x, y = (edit.tensor(each, "floats", type=type_code(np.dtype(np.float32))) for each in (*op.inputs, *op.outputs))
    op.raw.inputs, op.raw.outputs = [x], [y]
    edit.before("DEQUANTIZE", [given], x)
    edit.after("QUANTIZE", [y], final)


def _round_constants(op: Operator, form: Form, scales: Scales, rounder: Rounder) -> None:
    edit, result = Editor(op), scales[form]
    if is_plain_layer(op):
        return _round_layer(op, rounder(form[0], 8), scales[data_of(op), result.dtype])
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
