"""Finds an artifact's inputs and outputs in a model, whichever converter made it."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.tflite import StoredModel


@dataclasses.dataclass(frozen=True)
class Binding:
    """The tensors that hold a signature's inputs and outputs, by the artifact's names."""

    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


class Mismatch(Exception):
    """The model's inputs and outputs are not the artifact's."""


def bind(model: StoredModel, entry: Entry) -> Binding:
    """Matches by name if the signature has the artifact's names, and otherwise by position."""
    subgraph, (inputs, outputs) = model.ports(entry.name)
    wanted_inputs, wanted_outputs = ([port.name for port in side] for side in (entry.inputs, entry.outputs))
    if len(inputs[1]) < len(wanted_inputs):  # some converters drop what the function does not use
        wanted_inputs = [port.name for port in entry.inputs if port.position in entry.artifact.kept]
    return Binding(subgraph, _matched("inputs", wanted_inputs, *inputs), _matched("outputs", wanted_outputs, *outputs))


def _matched(side: str, wanted: Sequence[str], named: Mapping[str, int], in_order: Sequence[int]) -> dict[str, int]:
    if set(named) == set(wanted):
        return {name: named[name] for name in wanted}
    if len(in_order) != len(wanted):
        advice = " If it holds weights that the function takes as arguments, send those." if side == "inputs" else ""
        raise Mismatch(f"it has {len(in_order)} {side}, and the artifact has {len(wanted)}.{advice}".rstrip("."))
    if len(named) == len(wanted) and len({re.sub(r"_?\d+", "", name) for name in named}) == 1:
        in_order = [named[name] for name in sorted(named, key=_natural)]  # args_0, args_1: the converter reorders them
    return dict(zip(wanted, in_order))


def _natural(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
