"""The gradient that JAX serialized with a function, as a program."""

import dataclasses

from jax2tflite.emitter import compiler
from jax2tflite.emitter.formats.plain.for_tensorflow import adapt
from jax2tflite.emitter.frontend.entry import Entry, Port, load_gradient
from jax2tflite.emitter.ir import Program, dtypes
from jax2tflite.schemas import Limits, Options, Unsupported

_REMEDY = "This op is in the gradient: serialize without `vjp_order` to convert the function alone."


def is_differentiable(port: Port) -> bool:
    return dtypes.is_float(dtypes.part(port.dtype))


def program_of(entry: Entry, options: Options, limits: Limits) -> Program:
    """From the entry's inputs and its differentiable outputs' cotangents, to its differentiable inputs' cotangents."""
    vjp = load_gradient(entry, limits)
    taken = [*vjp.inputs[: len(entry.inputs)], *filter(is_differentiable, vjp.inputs[len(entry.inputs) :])]
    program = dataclasses.replace(vjp.program, inputs={port.name: vjp.program.inputs[port.name] for port in taken})
    try:
        (program,) = compiler.legalize_all([dataclasses.replace(vjp, program=program)], options)
    except Unsupported as refusal:
        explained = [each.model_copy(update={"reason": f"{each.reason} {_REMEDY}"}) for each in refusal.obstacles]
        raise Unsupported(explained) from None
    return adapt(*compiler.optimize([program], options))
