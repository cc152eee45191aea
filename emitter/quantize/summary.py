"""What the report says of a quantized model's contents."""

import math
from collections import Counter

from jax2tflite.emitter.quantize.graph import Graph, bias_of, weights_of
from jax2tflite.emitter.quantize.plan import AFTER_A_FLOAT, FEWEST_WEIGHTS, Method, Plan
from jax2tflite.emitter.tflite import ModelFile, Operator, shape_of, size_of, type_of
from jax2tflite.emitter.tflite.buffers import size_in_bytes
from jax2tflite.schemas import FloatWeights, Obstacle


def bytes_by_type(model: ModelFile) -> dict[str, int]:
    types = {x.buffer: type_of(x) for graph in model.subgraphs for x in graph.tensors if x.buffer}
    sizes: Counter[str] = Counter()
    for buffer, name in types.items():
        sizes[name] += size_in_bytes(model.buffers.contents[buffer])
    return dict(sizes.most_common())


def float_ops(graph: Graph, plan: Plan) -> list[Obstacle]:
    """Those that are in float for a reason of their own come first."""

    def is_float(op: Operator) -> bool:
        return op.name not in ("WHILE", "IF", "SHAPE") and any(type_of(x) == "float32" for x in op.inputs + op.outputs)

    left = (
        (op, plan[place]) for place, op in graph.ops.items() if plan[place].method.gives_floats or plan[place].reason
    )
    found = (Obstacle(op=op.name, reason=choice.reason, source=op.source) for op, choice in left if is_float(op))
    return sorted(dict.fromkeys(found), key=lambda each: each.reason == AFTER_A_FLOAT)


def float_weights(graph: Graph, plan: Plan, mode: str) -> list[FloatWeights]:
    """Each layer whose weights are floats, and any other large float32 constant but a bias."""
    found = {}
    for place, op in graph.ops.items():
        method, reason = plan[place].method, plan[place].reason
        is_wider = method is Method.HALF and mode != "float16"
        for x in op.inputs if method is Method.FLOAT or is_wider else ():
            is_large = not is_wider and size_of(x) >= FEWEST_WEIGHTS and not (op.kernel.is_layer and x is bias_of(op))
            if x.buffer and type_of(x) == "float32" and (is_large or x is weights_of(op)):
                why = f"It is kept in float16, which loses less. {reason}".strip() if is_wider else reason
                found[x.buffer] = FloatWeights(op=op.name, source=op.source, shape=list(shape_of(x)), reason=why)
    return sorted(found.values(), key=lambda each: -math.prod(each.shape))


def nothing_quantized(graph: Graph, plan: Plan) -> list[str]:
    """A note for the report, if no op was quantized."""
    if any(choice.method is not Method.FLOAT for choice in plan.values()):
        return []
    largest = max(graph.layers, key=lambda place: max(map(size_of, graph.ops[place].inputs)), default=None)
    why = f"Of its largest layer: {plan[largest].reason}" if largest else "It has no layer with constant weights."
    return [f"Nothing was quantized, so this is the float model. {why}"]
