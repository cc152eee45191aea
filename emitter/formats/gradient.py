"""The gradient that JAX serialized with a function, as a program."""

from __future__ import annotations

from jax2tflite.emitter import passes
from jax2tflite.emitter.entry import Entry, Port, load_gradient
from jax2tflite.emitter.formats.for_tensorflow import adapt
from jax2tflite.emitter.ir import dtypes
from jax2tflite.emitter.ir.rewrite import Program
from jax2tflite.schemas.limits import Limits
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import Unsupported

_REMEDY = "This op is in the gradient: serialize without `vjp_order` to convert the function alone."


def is_differentiable(port: Port) -> bool:
    return dtypes.is_float(dtypes.part(port.dtype))


def program_of(entry: Entry, options: Options, limits: Limits) -> Program:
    """From the entry's inputs and its differentiable outputs' cotangents, to its differentiable inputs' cotangents."""
    vjp = load_gradient(entry, limits)
    taken = [*vjp.inputs[: len(entry.inputs)], *filter(is_differentiable, vjp.inputs[len(entry.inputs) :])]
    program = Program({port.name: vjp.program.inputs[port.name] for port in taken}, vjp.program.outputs)
    obstacles = list(vjp.obstacles)
    try:
        program = passes.legalize_types(program, options)
    except Unsupported as refusal:
        obstacles += refusal.obstacles
    if obstacles:
        raise Unsupported([each.model_copy(update={"reason": f"{each.reason} {_REMEDY}"}) for each in obstacles])
    return adapt(*passes.optimize([program], options))
