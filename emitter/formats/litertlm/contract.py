"""Finds the parts of a step function, from tokens, positions and a cache to logits and the cache."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NoReturn

from jax2tflite.emitter.frontend.counters import counters_of
from jax2tflite.emitter.frontend.entry import Entry, Port, load_bound
from jax2tflite.emitter.frontend.ports import State, states_of
from jax2tflite.emitter.ir import BOOL, Dim, Shape, b, dims, dtypes, walk
from jax2tflite.emitter.ir.ops import UpdateSlice
from jax2tflite.schemas import InvalidArtifact, InvalidOption, Limits, listed

_FORM = (
    "format=litertlm takes a function from tokens int32[1, t], their positions int32[t] and a cache, "
    "to logits [1, t, vocabulary] and the cache."
)


@dataclasses.dataclass(frozen=True)
class Step:
    entry: Entry
    tokens: Port
    positions: Sequence[Port]
    """The input with a position for each of several tokens, if there is one."""
    starts: Sequence[Port]
    """The inputs that are filled with the first token's position: one of size 1, and the counters of tokens."""
    mask: Port | None
    caches: Sequence[State]
    logits: Port | None

    @property
    def length(self) -> Dim:
        """How many tokens it takes."""
        return self.tokens.shape[-1] if self.tokens.shape else 1

    @property
    def free_context(self) -> Dim | None:
        """The cache's length, if that is symbolic."""
        return next((size for each in self.caches for size in each.given.shape if dims.is_symbolic(size)), None)

    def pinned(self, sizes: Mapping[Dim, int], limits: Limits) -> "Step":
        """Imported again, with these of its dimensions fixed. Those that are fixed already are left alone."""
        entry, pins = self.entry, {str(size): n for size, n in sizes.items() if dims.is_symbolic(size)}
        if not pins:
            return self
        try:
            again = load_bound(entry.name, entry.artifact, {**entry.pinned, **pins}, entry.bound, limits)
        except InvalidOption:
            pinned = ",".join(f"{name}={size}" for name, size in pins.items())
            self.refuse(f"has constraints that rule out {pinned}", "Export it with none but `c >= t`.")
        inputs, outputs = (
            [dataclasses.replace(old, shape=new.shape) for old, new in zip(*both)]
            for both in ((entry.inputs, again.inputs), (entry.outputs, again.outputs))
        )
        return _parts(
            dataclasses.replace(again, checkpoint=entry.checkpoint, keys=entry.keys, inputs=inputs, outputs=outputs)
        )

    def refuse(self, fault: str, remedy: str) -> NoReturn:
        _refuse(self.entry, fault, remedy)


@dataclasses.dataclass(frozen=True)
class Steps:
    decode: Step
    """Of one token."""
    prefills: Sequence[Step]
    """As the user exported them."""
    context: Dim
    """The length of `decode`'s cache."""


def steps_of(entries: Sequence[Entry], limits: Limits) -> Steps:
    """One artifact serves for both. Of several, the one of a single token decodes, or else the one named so."""
    steps = [_for_one_sequence(_parts(entry), limits) for entry in entries]
    able = [x for x in steps if x.logits and (x.length == 1 or dims.is_symbolic(x.length))]
    if not any(x.logits for x in steps):
        steps[0].refuse("gives no logits", "Return them beside the cache, as floats whose last axis is the vocabulary.")
    if not able:
        remedy = "Export it with a symbolic number of tokens, or add an artifact of it for one token."
        steps[0].refuse(f"takes {steps[0].length} tokens at once, and decoding takes one", remedy)
    source = min(able, key=lambda x: (x.length != 1, "decode" not in x.entry.name))
    decode = source.pinned({source.length: 1}, limits)
    prefills = [x for x in steps if x is not source] or [source]
    for step in prefills:
        _check_prefill(step, decode, len(prefills))
    return Steps(decode, prefills, _context(decode))


def _refuse(entry: Entry, fault: str, remedy: str) -> NoReturn:
    raise InvalidArtifact(f"{_FORM} {entry.artifact.function} {fault}. {remedy}")


def _formatted(ports: Sequence[Port]) -> str:
    return listed([f"{port.name} {port.described().spelled}" for port in ports], most=5)


def _parts(entry: Entry) -> Step:
    counters = [x for x in counters_of(entry) if x.role == "state"]
    caches = [x for x in states_of(entry) if x.given not in counters]
    masks = [x for x in entry.inputs if x.role == "mask" and x.dtype == BOOL]
    rest = [x for x in entry.inputs if x not in dict(caches) and x not in masks + counters]
    integers = [x for x in rest if dtypes.is_integer(x.dtype) and len(x.shape) <= 2]
    tokens, *placed = _tokens_and_position(entry, integers, bool(counters))
    positions = [x for x in placed if _without_ones(x.shape)]
    starts = [x for x in placed if x not in positions] + counters
    if loose := [x for x in rest if x not in integers]:
        remedy = "Return each part of the cache in the shape and type that it came in, and give weights as `weights`."
        _refuse(entry, f"takes {_formatted(loose)}, and gives nothing like that back", remedy)
    if not caches:
        _refuse(entry, "takes no cache", "Pass the keys and values of earlier tokens in, and return them updated.")
    scores = [x for x in entry.outputs if x.role == "logits"]
    if scores[1:]:
        _refuse(entry, f"gives {_formatted(scores)}, of which any could be the logits", "Pass roles=NAME=logits.")
    if masks[1:]:
        _refuse(entry, f"takes the masks {_formatted(masks)}", "Compute them from the positions.")
    return Step(entry, tokens, positions, starts, next(iter(masks), None), caches, next(iter(scores), None))


def _tokens_and_position(entry: Entry, integers: Sequence[Port], has_counters: bool) -> list[Port]:
    """A function with counters may take no position. One that it returns changed is a counter of something else."""
    ordered, program = sorted(integers, key=lambda x: x.role), entry.program
    roles = [x.role for x in ordered]
    returned = walk((x for x in program.outputs.values() if x.is_discrete), lambda x: not x.is_discrete)
    if has_counters and roles == ["data"]:
        return ordered
    if roles == ["data", "position"] and not (has_counters and program.inputs[ordered[1].name] in returned):
        return ordered
    _refuse(
        entry,
        f"has the integer inputs {_formatted(integers)}" if integers else "has no integer input",
        "It needs two, the tokens and their positions, which roles=NAME=position names. Compute all else from those. "
        "A counter such as `cache_index` can replace the positions if it is returned with the number of tokens added.",
    )


def _for_one_sequence(step: Step, limits: Limits) -> Step:
    if len(step.tokens.shape) == 2 and _is_variable(batch := step.tokens.shape[0]):
        step = step.pinned({batch: 1}, limits)
    length, context = step.length, step.free_context
    if step.tokens.shape[:-1] not in ((), (1,)):
        step.refuse(f"takes the batch {_formatted([step.tokens])}", "Export it for one sequence.")
    if any(_without_ones(x.shape) != (length,) for x in step.positions):
        step.refuse(
            f"takes {_formatted([step.tokens, *step.positions])}", "Give one position a token, or the first one."
        )
    free = [size for size in (length, context) if dims.is_symbolic(size)]
    if not all(map(_is_variable, free)) or sorted(map(str, free)) != sorted(step.entry.constraints.names):
        remedy = (
            "Use one plain variable for the number of tokens and another for the cache, and pin others with `dims`."
        )
        step.refuse(f"takes {_formatted([step.tokens, step.caches[0].given])}", remedy)
    if (logits := step.logits) and (
        _without_ones(logits.shape[:-1]) not in ((), (length,)) or logits.shape[-1] in free
    ):
        step.refuse(f"gives {_formatted([logits])}", "Return a row of logits for each token, or for the last.")
    if free and context is not None and (broken := step.entry.constraints.violated(dict.fromkeys(map(str, free), 1))):
        remedy = f"Export it with none but `c >= t`, or set `dims` to a length, such as `{context}=1024`."
        step.refuse(f"has a constraint that LiteRT-LM would break as it grows the cache ({broken[0]})", remedy)
    return step


def _is_variable(size: Dim) -> bool:
    return dims.is_symbolic(size) and str(size).isidentifier()


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _check_prefill(step: Step, decode: Step, count: int) -> None:
    def form(each: Step) -> list[object]:
        return [(dims.declared(x.given.shape), x.given.dtype) for x in each.caches]

    if form(step) != form(decode):
        own, other = (_formatted([x.given for x in each.caches]) for each in (step, decode))
        step.refuse(f"has the cache {own} in one artifact, and {other} in another", "Export all with one cache.")
    if (context := step.free_context) is not None and (count > 1 or not dims.is_symbolic(step.length)):
        remedy = f"Export one prefill for a symbolic number of tokens, or set `dims` to a length: `{context}=1024`."
        step.refuse("has a cache of symbolic length, which LiteRT-LM fills with any number of tokens at once", remedy)


def _context(decode: Step) -> Dim:
    """A fixed one is the length of the axis along which the positions say where to write."""
    program = decode.entry.program
    positions = {program.inputs[x.name] for x in decode.starts}
    lengths = {
        size
        for node in walk(program.outputs[cache.returned.name] for cache in decode.caches)
        if isinstance(node, UpdateSlice)
        for size, written, start in zip(node.shape, node.update.shape, b.unstack(node.start, 0))
        if size != written and not positions.isdisjoint(walk([start], lambda x: not x.is_discrete))
    }
    if (context := decode.free_context) is None:
        if not lengths:
            remedy = "Write with `lax.dynamic_update_slice` or `.at[].set`, or make the cache's length symbolic."
            decode.refuse("writes no row of its cache at the position, so the cache's length is not known", remedy)
        context = max(lengths)
    if odd := [x.given for x in decode.caches if context not in x.given.shape]:
        remedy = "Give every part of the cache a row for each position. A sliding window can be a mask."
        decode.refuse(f"has a cache of {context} rows, and {_formatted(odd)} has no such axis", remedy)
    if odd := [x.given for x in decode.caches if sum(map(dims.is_symbolic, x.given.shape)) > 1]:
        decode.refuse(f"takes {_formatted(odd)}", "Only one axis of a cache can be symbolic.")
    if (mask := decode.mask) and _without_ones(mask.shape) != (context,):
        decode.refuse(f"takes {_formatted([mask])}", "A mask is bool[t, c]. Compute any other from the positions.")
    return context
