"""`state=internal`: the model that keeps its state in variables, from the one that takes and gives it."""

from collections.abc import Sequence

from jax2tflite.emitter.frontend.entry import Entry, variables_of
from jax2tflite.emitter.quantize.editing import copy_of
from jax2tflite.emitter.targets import Target
from jax2tflite.emitter.tflite import ModelFile, type_of
from jax2tflite.emitter.tflite.variables import Ports, move_into_variables
from jax2tflite.schemas import Report
from jax2tflite.schemas.signature import StateVariable


def with_internal_state(model: ModelFile, entries: Sequence[Entry], target: Target, report: Report) -> ModelFile:
    """A copy of the finished model, which stays as it is for the parity check."""
    states = [
        Ports(
            variable.name,
            variable.initial,
            [(x.name, port.name) for x in entries for port in x.inputs if port.variable is variable],
            [(x.name, port.name) for x in entries for port in x.outputs if port.variable is variable],
        )
        for variable in variables_of(entries)
    ]
    outputs = {x.name: [port.name for port in x.external.outputs] for x in entries}
    tensors = move_into_variables(model := copy_of(model), states, outputs, target.resets_to_zero)
    report.state = [
        StateVariable(
            name=x.name, shape=list(x.initial.shape), dtype=type_of(tensors[x.name]), starts_at_zero=not x.initial.any()
        )
        for x in states
    ]
    return model
