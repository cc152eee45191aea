"""Decides which inputs and outputs become variables of the model with `state=internal`, and what they start as.

This changes what the model computes, so it takes more evidence than `ports` needs for the role `state`.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jax2tflite.emitter.frontend import overrides, weights
from jax2tflite.emitter.frontend.artifact import Leaf
from jax2tflite.emitter.frontend.entry import Entry, Port, Variable
from jax2tflite.emitter.frontend.overrides import End, Link
from jax2tflite.emitter.frontend.ports import UNNAMED, states_of, with_roles
from jax2tflite.emitter.ir import Array, dims
from jax2tflite.schemas import InvalidOption, InvalidWeights, Options, listed
from jax2tflite.schemas.inspection import Role
from jax2tflite.schemas.signature import INITIAL_STATE, RESET

_STATE_WORD = re.compile(r"(^|_)(state|carry|cache|hidden|memory)s?\d*(_|$)")
_NEW, _BEFORE_OR_AFTER = {"new", "updated"}, {"new", "updated", "next", "prev", "old", "in", "out"}


def with_variables(entries: Sequence[Entry], options: Options, initial: Mapping[str, Array]) -> list[Entry]:
    """`initial` has the starting values that are not zero, by an input's name, its path, or `arr_N` for argument N."""
    if any(entry.name == RESET for entry in entries):
        raise InvalidOption(f"state=internal adds a signature named {RESET}. Rename that artifact's file.")
    declared, links = overrides.resolve(entries, options)
    linked = {end for link in links for end in link}
    free = {(x.name, port) for x in entries for port in x.ports if declared.get((x.name, port), "state") == "state"}
    free -= linked
    links += [link for entry in entries for link in _of_marked_inputs(entry, free, declared)]
    links = links or [link for entry in entries for link in _by_name(entry, free)]
    if not links:
        raise _no_evidence(entries, options)

    variables: dict[End, Variable] = {}
    for given, returned in _groups(entries, links, free):
        variables |= dict.fromkeys(given + returned, _variable(given, returned, initial, variables))
    _check_all_connected(entries, variables, declared)
    known = {key for entry in entries for i, leaf in enumerate(entry.artifact.arguments) for key in _keys(i, leaf)}
    if unknown := [f"{INITIAL_STATE}/{key}" for key in initial if key not in known]:
        raise InvalidWeights(f"No input is named by {listed(unknown)}. {overrides.list_ports(entries)}")

    def assigned(signature: str, ports: Sequence[Port]) -> list[Port]:
        return [dataclasses.replace(port, variable=variables.get((signature, port))) for port in ports]

    return [
        dataclasses.replace(x, inputs=assigned(x.name, x.inputs), outputs=assigned(x.name, x.outputs)) for x in entries
    ]


def _of_marked_inputs(entry: Entry, free: set[End], declared: Mapping[End, Role]) -> Iterator[Link]:
    """The partners of the inputs that are donated or declared as state. JAX itself pairs buffers by shape alone."""
    inputs, outputs = ([x for x in side if (entry.name, x) in free] for side in (entry.inputs, entry.outputs))
    donated = {entry.artifact.arguments[i].path.argument for i in entry.artifact.donated}
    marked = [x for x in inputs if x.leaf.path.argument in donated or (entry.name, x) in declared]
    partners: dict[Port, Port] = {}
    for choose in (_named_alike, _in_the_same_place, _only_value):
        options = {x: [y for y in outputs if _is_like(x, y) and y not in partners.values()] for x in marked}
        chosen = {x: y for x in marked if x not in partners and (y := choose(entry, x, options[x]))}
        partners |= {x: y for x, y in chosen.items() if list(chosen.values()).count(y) == 1}
    for x in (x for x in marked if x not in partners):
        if rivals := [y.name for y in outputs if _is_like(x, y) and y not in partners.values()]:
            raise InvalidOption(
                f"{x.name} is state, and nothing shows which output is its next value: {listed(rivals)}. "
                f"Say so with `roles`, as `{x.name}=state:{rivals[-1]}`, or `{x.name}=data` if none is."
            )
    return (((entry.name, x), (entry.name, y)) for x, y in partners.items())


def _is_like(given: Port, returned: Port) -> bool:
    return (given.shape, given.leaf.jax_dtype) == (returned.shape, returned.leaf.jax_dtype) and 0 not in given.shape


def _stem(port: Port, affixes: set[str]) -> str:
    """Its name without those words, and without the leading numbers of a place in a tuple of results."""
    return "_".join(word for word in re.sub(r"^(\d+_)+", "", port.name).split("_") if word not in affixes)


def _named_alike(entry: Entry, given: Port, options: Sequence[Port]) -> Port | None:
    alike = [x for x in options if _stem(x, _BEFORE_OR_AFTER) == _stem(given, _BEFORE_OR_AFTER)]
    return alike[0] if len(alike) == 1 else None


def _in_the_same_place(entry: Entry, given: Port, options: Sequence[Port]) -> Port | None:
    """Its counterpart in the one subtree of the results that has its argument's keys, shapes and types."""

    def layout(ports: Sequence[Port], prefix: tuple[str, ...]) -> dict[tuple[str, ...], object]:
        below = (x for x in ports if x.leaf.path.keys[: len(prefix)] == prefix)
        return {x.leaf.path.keys[len(prefix) :]: (x.shape, x.leaf.jax_dtype) for x in below}

    keys = given.leaf.path.keys
    argument = layout([x for x in entry.inputs if x.leaf.path.argument == given.leaf.path.argument], ())
    found = [
        x
        for x in options
        if keys and x.leaf.path.keys[-len(keys) :] == keys
        if layout(entry.outputs, x.leaf.path.keys[: -len(keys)]) == argument
    ]
    return found[0] if len(found) == 1 else None


def _only_value(entry: Entry, given: Port, options: Sequence[Port]) -> Port | None:
    """A recurrent cell often returns one array twice, as its output and as its state."""
    return options[-1] if len({entry.program.outputs[x.name] for x in options}) == 1 else None


def _by_name(entry: Entry, free: set[End]) -> Iterator[Link]:
    """`h` and `new_h`, or `state_in` and `state_out`. `audio_in` and `audio_out` are a filter's."""
    inputs, outputs = ([x for x in side if (entry.name, x) in free] for side in (entry.inputs, entry.outputs))
    pairs = []
    for x in inputs:
        y = _named_alike(entry, x, [y for y in outputs if _is_like(x, y)])
        if y and (_STATE_WORD.search(x.name) or _stem(y, _NEW) == x.name != _stem(y, set())):
            pairs.append(((entry.name, x), (entry.name, y)))
    return iter(pairs)


def _no_evidence(entries: Sequence[Entry], options: Options) -> InvalidOption:
    guessed = [f"{x.name}=state:{y.name}" for entry in with_roles(entries, options) for x, y in states_of(entry)]
    return InvalidOption(
        "state=internal needs to know which inputs are state. Donate those arguments (`donate_argnums`), name each "
        "result after its argument (`new_h` for `h`), or give `roles`, such as "
        f"`{','.join(guessed) or 'INPUT=state:OUTPUT'}`. {overrides.list_ports(entries)}"
    )


def _groups(entries: Sequence[Entry], links: Sequence[Link], free: set[End]) -> list[tuple[list[End], list[End]]]:
    """The inputs and the outputs of each variable. Signatures share one if its ports have the same names there."""
    inputs = [(entry.name, port) for entry in entries for port in entry.inputs]
    outputs = [(entry.name, port) for entry in entries for port in entry.outputs]
    linked = {end for link in links for end in link}
    groups: list[set[End]] = []
    for given, returned in links:
        taken = {given[1].name}
        group = {given, returned}
        for side, names in ((inputs, taken), (outputs, taken | {returned[1].name})):
            elsewhere = (x for x in side if x[0] not in (given[0], returned[0]) and not UNNAMED.fullmatch(x[1].name))
            group |= {x for x in elsewhere if x[1].name in names and (x in free or x in linked)}
        groups = [x for x in groups if not x & group] + [group.union(*(x for x in groups if x & group))]
    found = [([x for x in inputs if x in group], [x for x in outputs if x in group]) for group in groups]
    return sorted(found, key=lambda each: inputs.index(each[0][0]))


def _variable(
    given: Sequence[End], returned: Sequence[End], initial: Mapping[str, Array], others: Mapping[End, Variable]
) -> Variable:
    signature, first = given[0]
    for name, port in (*given, *returned):
        if not dims.is_static(port.shape):
            pins = ",".join(f"{each}=1" for each in dims.variables(*port.shape))
            raise InvalidOption(
                f"The state {port.name} is {port.described().spelled}, and a variable has a fixed size. "
                f"Pin it with `dims`, such as `{pins}`."
            )
        if not _is_like(first, port):
            raise InvalidOption(
                f"{signature}/{first.name} and {name}/{port.name} would be one variable, but they are "
                f"{first.described().spelled} and {port.described().spelled}. A variable has elements, in one shape."
            )
    if len({name for name, _ in returned}) < len(returned):
        names = listed([port.name for _, port in returned])
        raise InvalidOption(f"{names} are all the next value of {first.name}. Give it one partner in each signature.")
    value = np.broadcast_to(np.zeros((), first.dtype), first.shape)
    if key := next((key for _, port in given for key in _keys(port.position, port.leaf) if key in initial), None):
        if initial[key].shape != first.shape or not weights.fits(initial[key], first.leaf.dtype):
            raise InvalidWeights(
                f"The initial value of {first.name} is {initial[key].dtype}{list(initial[key].shape)}, "
                f"and the state is {first.described().spelled}."
            )
        value = initial[key].astype(first.leaf.dtype).astype(first.dtype)
    is_taken = any(each.name == first.name for each in others.values())
    return Variable(f"{signature}/{first.name}" if is_taken else first.name, value)


def _keys(position: int, argument: Leaf) -> tuple[str, ...]:
    return argument.name, weights.key_of(argument), f"arr_{position}"


def _check_all_connected(
    entries: Sequence[Entry], variables: Mapping[End, Variable], declared: Mapping[End, Role]
) -> None:
    """A signature that makes the state under another name would be left with no way to pass it on."""
    states = [(x.name, port) for x in entries for port in x.inputs if (x.name, port) in variables]
    for entry in (x for x in entries if not any((x.name, port) in variables for port in x.ports)):
        for port in (x for x in entry.outputs if (entry.name, x) not in declared):
            for signature, given in (x for x in states if _is_like(x[1], port)):
                output = f"{entry.name}/{port.name}"
                raise InvalidOption(
                    f"{output} has the shape of the state {given.name}, and another name. Say with `roles` whether it "
                    f"sets that state, as `{signature}/{given.name}=state:{output}`, or not, as `{output}=data`."
                )
