"""Gives each input and output of a model its role: data, weight, state, mask, position or logits.

The `roles` option comes first. The rest is inferred from names, shapes and what the program does with each input.
"""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from jax2tflite.emitter.frontend import overrides
from jax2tflite.emitter.frontend.counters import counters_of
from jax2tflite.emitter.frontend.entry import Entry, Port
from jax2tflite.emitter.frontend.overrides import End, Link
from jax2tflite.emitter.frontend.uses import uses_of
from jax2tflite.emitter.ir import BOOL, Value, dtypes, ops
from jax2tflite.schemas import InvalidOption, Options
from jax2tflite.schemas.inspection import Role

_POSITION = re.compile(r"pos|start|offset|index|step|length", re.IGNORECASE)
_PARAMETERS = re.compile(r"(params|parameters|variables|weights)_")
_GRADIENT = re.compile(r"(^|_)grad(ient)?s?(_|$)")
UNNAMED = re.compile(r"(in|out)put_\d+")


class State(NamedTuple):
    """An input, and the output that the caller passes back as that input."""

    given: Port
    returned: Port


def states_of(entry: Entry) -> list[State]:
    """The state that a signature feeds back to itself in an unchanged shape."""
    outputs = {port.name: port for port in entry.outputs}
    pairs = (State(port, outputs[name]) for port in entry.inputs for name in port.partners if name in outputs)
    return [pair for pair in pairs if pair.given.shape == pair.returned.shape]


def with_roles(entries: Sequence[Entry], options: Options, zeros: Collection[End] = ()) -> list[Entry]:
    """`zeros` are the inputs that are zero in all of the user's samples, as an initial state is."""
    declared, links = overrides.resolve(entries, options)
    kept = {(x.name, port): port.variable for x in entries for port in x.ports if port.variable}
    reads = [(x.name, port) for x in entries for port in x.inputs if port.variable]
    links += [(x, y) for x in reads for y in kept if y not in reads and kept[x] is kept[y]]
    declared |= dict.fromkeys(kept, "state")
    roles, linked = dict[End, Role](), set(itertools.chain(*links))
    for entry in entries:
        own = {port: role for (name, port), role in declared.items() if name == entry.name}
        for counter in counters_of(entry).items() if options.is_chat_model else ():
            if own.keys().isdisjoint(counter):
                own |= dict.fromkeys(counter, "state")
                links.append(link := ((entry.name, counter[0]), (entry.name, counter[1])))
                linked.update(link)
        guessed = _input_roles(entry, own, options) | own
        free = [port for port in entry.ports if own.get(port, "state") == "state" and (entry.name, port) not in linked]
        states = _states(entry, free, guessed, {port for name, port in zeros if name == entry.name}, options)
        guessed |= dict.fromkeys(itertools.chain(*states), "state")
        links += [((entry.name, given), (entry.name, returned)) for given, returned in states]
        roles |= {(entry.name, port): role for port, role in (_logits(entry, guessed, options) | guessed).items()}
    excluded = {end for end, role in roles.items() if role != "state" and (role != "weight" or end in declared)}
    links += _across_signatures(entries, links, excluded)

    partners: dict[End, dict[str, None]] = {}
    for end, (signature, other) in (ends for link in links for ends in (link, link[::-1])):
        partners.setdefault(end, {})[other.name if signature == end[0] else f"{signature}/{other.name}"] = None
    if lone := next((end[1] for end, role in declared.items() if role == "state" and end not in partners), None):
        raise InvalidOption(
            f"`roles` makes {lone.name} state, but no possible partner is {lone.described().spelled}. "
            f"Name one, as in `INPUT=state:OUTPUT`. {overrides.list_ports(entries)}"
        )
    roles |= dict.fromkeys(partners, "state")

    def assigned(signature: str, ports: Sequence[Port]) -> list[Port]:
        ends = ((signature, port) for port in ports)
        return [dataclasses.replace(x[1], role=roles.get(x, "data"), partners=(*partners.get(x, ()),)) for x in ends]

    return [
        dataclasses.replace(x, inputs=assigned(x.name, x.inputs), outputs=assigned(x.name, x.outputs)) for x in entries
    ]


def _input_roles(entry: Entry, declared: Mapping[Port, Role], options: Options) -> dict[Port, Role]:
    """Weights, masks and positions."""
    uses, inputs = uses_of(entry.program, entry.example), [port for port in entry.inputs if port not in declared]
    integers = [port for port in inputs if dtypes.is_integer(port.dtype)]
    evidence = {port: (uses[port.name].is_offset, bool(_POSITION.search(port.name))) for port in integers}
    if options.is_chat_model:  # its inputs are tokens, one position, masks and the cache
        ranked = sorted((x for x in integers if len(x.shape) <= 2), key=lambda x: (evidence[x], -len(x.shape)))
        positions = [] if "position" in declared.values() else ranked[1:][-1:]
        if any(role == "state" and dtypes.is_integer(x.dtype) for x, role in declared.items()):  # it may take none
            positions = [x for x in positions if any(evidence[x])]
        return {**{x: "mask" for x in inputs if x.dtype == BOOL}, **dict.fromkeys(positions, "position")}
    weights = [port for port in inputs if uses[port.name].fan_in or _PARAMETERS.match(port.name)]
    return {
        **dict.fromkeys(weights if len(weights) < len(entry.inputs) else (), "weight"),
        **{port: "position" for port in integers if uses[port.name].limit and any(evidence[port])},
        **{port: "mask" for port in inputs if "mask" in port.name.lower()},
    }


def _logits(entry: Entry, roles: Mapping[Port, Role], options: Options) -> dict[Port, Role]:
    """The outputs that are named so. Failing that, any that could be logits, if the request needs some."""
    scores = [port for port in entry.outputs if port not in roles and dtypes.is_float(port.dtype) and port.shape]
    are_needed = options.is_chat_model or options.max_kl is not None
    found = [port for port in scores if "logit" in port.name.lower()] or (scores if are_needed else [])
    return {} if "logits" in roles.values() else dict.fromkeys(found, "logits")


def _states(
    entry: Entry, free: Collection[Port], roles: Mapping[Port, Role], zeros: Collection[Port], options: Options
) -> list[State]:
    """Pairs inputs with outputs of their shape and type. In-place updates decide first, then names, then order."""
    program, free, words = entry.program, set(free), {port: _words(port) for port in entry.ports}
    inputs = [x for x in entry.inputs if x in free and (x in roles or not x.leaf.jax_dtype.startswith("key"))]
    outputs = [x for x in entry.outputs if x in free and (x in roles or not _GRADIENT.search(x.name))]
    certain = {port for port, role in roles.items() if role == "state"}
    if options.is_chat_model:
        inputs = [x for x in inputs if x in certain or (x not in roles and (x.dtype.kind not in "iu" or x.shape[2:]))]
        certain.update(inputs)

    bits = {program.inputs[port.name]: 1 << port.position for port in entry.inputs}
    for node in program.values:
        for x in node.inputs:
            bits[node] = bits.get(node, 0) | bits.get(x, 0)
    sources = {port: bits.get(program.outputs[port.name], 0) for port in entry.outputs}
    buffers = {port: _updated_buffer(program.outputs[port.name]) for port in outputs}

    def likeness(pair: State) -> int:
        """Numbers alone may be places in tuples that do not correspond."""
        shared = words[pair.given] & words[pair.returned]
        return len(shared) if any(not word.replace("_", "").isdigit() for word in shared) else 0

    def is_evident(pair: State) -> bool:
        (given, returned), is_exact = pair, pair.given.shape == pair.returned.shape
        return bool(likeness(pair)) or (is_exact and (given in zeros or given in certain or returned in certain))

    def is_recurrent(pair: State) -> bool:
        """A function with one output, or an input and an output that meet no others, is more often a filter."""
        (given, returned), bit = pair, 1 << pair.given.position
        feeds_others = given is not entry.inputs[0] and sum(bool(each & bit) for each in sources.values()) > 1
        meets_others = sources[returned] != bit or feeds_others
        return given.dtype.kind == "f" and given.shape == returned.shape and len(sources) > 1 and meets_others

    def is_count(pair: State) -> bool:
        """A single integer that comes back with a constant added, beside other results."""
        x, result = program.inputs[pair.given.name], program.outputs[pair.returned.name]
        is_step = isinstance(result, ops.Add) and x in result.inputs and any(y.is_constant for y in result.inputs)
        return is_step and x.is_discrete and x.size == 1 and pair.given not in roles and len(sources) > 1

    def rank(pair: State) -> tuple[bool, int, bool]:
        return buffers[pair.returned] is program.inputs[pair.given.name], likeness(pair), is_evident(pair)

    certain_inputs = sum(1 << x.position for x in inputs if x in certain)
    allowed = [(y, -1 if y in certain else sources[y] | certain_inputs) for y in outputs[::-1]]
    candidates = [State(x, y) for x in inputs[::-1] for y, mask in allowed if mask >> x.position & 1 and x.fits(y)]
    states, taken = [], set[Port]()
    for pair in sorted(candidates, key=rank, reverse=True):
        if taken.isdisjoint(pair) and (is_evident(pair) or is_recurrent(pair) or is_count(pair)):
            states.append(pair)
            taken.update(pair)
    # In (x, h) -> (y, h) all four may have one shape. The first input is then data, and not a second state.
    first = min(states, key=lambda pair: (is_evident(pair), pair.given.position), default=None)
    has_data = any(x not in taken and x.dtype != BOOL and roles.get(x, "data") == "data" for x in entry.inputs)
    is_data = first and not is_evident(first) and (not has_data or (first.given is entry.inputs[0] and states[1:]))
    return [pair for pair in states if not (is_data and pair is first)]


def _words(port: Port) -> set[str]:
    """The words of its name, and each ending too, so that `k_0_1` is more like `new_k_0_1` than like `new_k_1_0`."""
    words = [word for word in port.name.lower().split("_") if word]
    return {*words, *("_".join(words[i:]) for i in range(len(words)))}


def _updated_buffer(x: Value) -> Value | None:
    """The array that `x` is an in-place update of."""
    is_updated = False
    while isinstance(x, ops.UpdateSlice | ops.Reshape | ops.Cast):
        x, is_updated = x.x, is_updated or isinstance(x, ops.UpdateSlice)
    return x if is_updated else None


def _across_signatures(entries: Sequence[Entry], links: Sequence[Link], excluded: Collection[End]) -> Iterator[Link]:
    """An output feeds another signature's input if it, or its own partner, is named as that input or its partner."""
    partner = {end: other[1] for link in links for end, other in (link, link[::-1]) if end[0] == other[0]}

    def names(end: End) -> set[str]:
        ports = () if end in excluded else (end[1], partner.get(end, end[1]))
        return {port.name for port in ports if not UNNAMED.fullmatch(port.name)}

    outputs = [(end, names(end)) for entry in entries for end in ((entry.name, port) for port in entry.outputs)]
    for given in ((entry.name, port) for entry in entries for port in entry.inputs):
        own = names(given)
        yield from ((given, x) for x, other in outputs if x[0] != given[0] and own & other and given[1].fits(x[1]))
