"""Finds the ports that the `roles` option names, and checks that each can have its role."""

from collections.abc import Sequence
from typing import NoReturn

from jax2tflite.emitter.frontend.entry import Entry, Port
from jax2tflite.emitter.ir import dtypes
from jax2tflite.schemas import InvalidOption, Options, listed
from jax2tflite.schemas.inspection import Role

End = tuple[str, Port]
"""A port, with the name of its signature."""
Link = tuple[End, End]
"""A state's input and output."""


def resolve(entries: Sequence[Entry], options: Options) -> tuple[dict[End, Role], list[Link]]:
    inputs = [(entry.name, port) for entry in entries for port in entry.inputs]
    outputs = [(entry.name, port) for entry in entries for port in entry.outputs]

    def refuse(problem: str) -> NoReturn:
        raise InvalidOption(f"`roles` {problem}. {list_ports(entries)}")

    def named(name: str, ends: Sequence[End], kind: str) -> list[End]:
        found = [(signature, port) for signature, port in ends if name in (port.name, f"{signature}/{port.name}")]
        return found or refuse(f"names {name}, which is not {kind}")

    roles, links = dict[End, Role](), list[Link]()
    for name, role, partner in options.declared_roles:
        if role == "logits":
            ends = named(
                name, [x for x in outputs if dtypes.is_float(x[1].dtype) and x[1].shape], "an output of floats"
            )
        elif role == "position":
            ends = named(name, [x for x in inputs if dtypes.is_integer(x[1].dtype)], "an input of integers")
        elif role in ("weight", "mask") or partner:
            ends = named(name, inputs, "an input")
        else:
            ends = named(name, inputs + outputs, "an input or an output")
        for end in list(ends) if partner else ():
            fitting = [x for x in named(partner, outputs, "an output") if end[1].fits(x[1])]
            ends += fitting or refuse(f"pairs {name} with {partner}, which has another shape or type")
            links += [(end, x) for x in fitting]
        for end in ends:
            if roles.setdefault(end, role) != role:
                refuse(f"makes {end[1].name} both {roles[end]} and {role}")
    return roles, links


def list_ports(entries: Sequence[Entry]) -> str:
    def formatted(entry: Entry, ports: Sequence[Port]) -> str:
        prefix = f"{entry.name}/" if entries[1:] else ""
        return listed([f"{prefix}{port.name} {port.described().spelled}" for port in ports]) or "none"

    return " ".join(f"Inputs: {formatted(x, x.inputs)}. Outputs: {formatted(x, x.outputs)}." for x in entries)
