"""Instruments a function to record events, inside its loops and branches too.

Each record is a 32-bit word of flags. The flags of a loop's iterations are combined by `or`.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax2tflite.emitter.parity.reference import mlir

CHOOSING = ("stablehlo.select", "stablehlo.case")
CONTROL = ("stablehlo.while", "stablehlo.case")
HIT_LIMIT = "hit limit"

_MOST_PER_LINE, _MOST_RECORDED, _MAX_BRANCHES = 2, 48, 31
_RESHAPING = ("stablehlo.broadcast_in_dim", "stablehlo.dynamic_broadcast_in_dim", "stablehlo.reshape")

Words = dict[Hashable, Any]


@dataclasses.dataclass(frozen=True)
class Choice:
    index: tuple[int, ...]
    line: Hashable
    op: Any

    @property
    def branches(self) -> int:
        return len(self.op.regions) or 2


def record_branches(main: Any, choices: Sequence[Choice]) -> tuple[Words, dict[tuple[int, ...], int]]:
    """Returns, by each choice's index, a word with a bit for each branch taken, and its number of branches.

    `main` gains a last argument, the iteration limit of data-dependent loops. `HIT_LIMIT` flags that one reached it.
    """
    block = mlir.body(main)
    varying = set(block.arguments)
    _spread(block, varying)
    recorded = {choice.op: choice for choice in _worth_recording(choices, varying)}
    loops = [op for op in mlir.within(main) if op.name == "stablehlo.while" and _test(op) in varying]
    limit = block.add_argument(_word(), ir.Location.unknown())
    counters = {limited(loop, limit) for loop in loops}

    def observe(op: Any) -> Words:
        if op in counters:
            return {HIT_LIMIT: _as_word(mlir.compare(op.results[len(op.results) - 1], "GE", limit))}
        return {recorded[op].index: _branches_taken(recorded[op])} if op in recorded else {}

    branches = {choice.index: choice.branches for choice in recorded.values()}
    return gathered(block, observe), branches


def _test(loop: Any) -> Any:
    return mlir.terminator(mlir.body(loop)).operands[0]


def _spread(block: Any, varying: set[Any]) -> None:
    """Adds the values that depend on the elements of the varying ones."""
    for op in (view.operation for view in block.operations):
        if op.name == "stablehlo.while":
            _spread_around(op, varying)
            continue
        for region in op.regions if op.name in CONTROL else ():
            _spread(region.blocks[0], varying)
        reads = (x for inner in mlir.within(op) for x in inner.operands)
        if op.name != "stablehlo.get_dimension_size" and not varying.isdisjoint(reads):
            varying.update(op.results)


def _spread_around(loop: Any, varying: set[Any]) -> None:
    condition, body = mlir.body(loop, 0), mlir.body(loop, 1)
    states = list(zip(loop.operands, mlir.terminator(body).operands, condition.arguments, body.arguments, loop.results))
    _spread(body, varying)
    while grown := [x for first, following, *x in states if {first, following} & varying and x[1] not in varying]:
        varying.update(*grown)
        _spread(body, varying)
    _spread(condition, varying)
    varying.update(loop.results if _test(loop) in varying else ())


def _worth_recording(choices: Iterable[Choice], varying: set[Any]) -> list[Choice]:
    """Each instrumented choice costs XLA a kernel, so repeats of a source line come last, if at all."""
    seen, lines, ranked = set(), Counter[Hashable](), []
    for choice in choices:
        test = _unstretched(choice.op.operands[0])
        reads = [] if isinstance(test.owner, ir.Block) else list(test.owner.operands)
        finds_nan = len(reads) == 2 and reads[0] == reads[1]  # a library's own test for NaN
        # Instrumenting keeps dead ops alive, and XLA crashes compiling a factorization of empty matrices.
        is_redundant = finds_nan or all(
            isinstance(x.type, ir.RankedTensorType) and 0 in x.type.shape for x in choice.op.results
        )
        if test in varying and test not in seen and not is_redundant and choice.branches <= _MAX_BRANCHES:
            seen.add(test)
            ranked.append((lines[choice.line], choice))
            lines[choice.line] += 1
    ranked.sort(key=lambda pair: pair[0])
    return [choice for repeats, choice in ranked if repeats < _MOST_PER_LINE][:_MOST_RECORDED]


def _unstretched(x: Any) -> Any:
    while not isinstance(x.owner, ir.Block) and x.owner.operation.name in _RESHAPING:
        x = x.owner.operands[0]
    return x


def _branches_taken(choice: Choice) -> Any:
    test = _unstretched(choice.op.operands[0])
    if choice.op.name == "stablehlo.select":
        yes = _as_word(test)
        return joined(stablehlo.add(stablehlo.add(yes, yes), _as_word(stablehlo.not_(test))))
    test, last = choice.op.operands[0], mlir.integer(choice.branches - 1)
    branch = stablehlo.select(mlir.compare(test, "LT", mlir.integer(0)), last, stablehlo.minimum(test, last))
    return stablehlo.shift_left(mlir.integer(1), branch)


def _word() -> Any:
    return ir.RankedTensorType.get([], ir.IntegerType.get_signless(32))


def _as_word(test: Any) -> Any:
    return mlir.converted(test, _word().element_type)


def joined(x: Any) -> Any:
    """The bitwise `or` of all the elements, which are words or booleans."""
    reduction = stablehlo.ReduceOp([_word()], [_as_word(x)], [mlir.integer(0)], list(range(x.type.rank)))
    block = reduction.regions[0].blocks.append(_word(), _word())
    with ir.InsertionPoint(block):
        stablehlo.return_([stablehlo.or_(*block.arguments)])
    return reduction.result


def gathered(block: Any, observe: Callable[[Any], Words]) -> Words:
    """The words that `observe` builds for each op, as values at the end of the block."""
    words: Words = {}
    *ops, end = (view.operation for view in block.operations)
    for op in ops:
        with ir.InsertionPoint(end):
            found = [observe(op)]
            if op.name in CONTROL:
                found.append((_out_of_loop if op.name == "stablehlo.while" else _out_of_branch)(op, observe))
            for key, word in (pair for each in found for pair in each.items()):
                words[key] = stablehlo.or_(words[key], word) if key in words else word
    return words


def _out_of_loop(loop: Any, observe: Callable[[Any], Words]) -> Words:
    if not (words := gathered(mlir.body(loop, 1), observe)):
        return {}
    count = len(loop.results)
    wider = _carrying(loop, [lambda old, word=word: stablehlo.or_(old, word) for word in words.values()])
    return dict(zip(words, list(wider.results)[count:]))


def _out_of_branch(branch: Any, observe: Callable[[Any], Words]) -> Words:
    branches: Mapping[Any, Words] = {region.blocks[0]: gathered(region.blocks[0], observe) for region in branch.regions}
    if not (keys := list({key: None for words in branches.values() for key in words})):
        return {}
    for block, words in branches.items():
        with ir.InsertionPoint(end := mlir.terminator(block)):
            more = [words[key] if key in words else mlir.integer(0) for key in keys]
        mlir.return_instead(block, [*end.operands, *more])
    return dict(zip(keys, list(_widened(branch, [], len(keys)).results)[-len(keys) :]))


def limited(loop: Any, limit: Any) -> Any:
    """Replaces a loop by one that stops at the iteration limit, and whose last result counts its iterations."""
    loop = _carrying(loop, [lambda iterations: stablehlo.add(iterations, mlir.integer(1))])
    condition = mlir.body(loop)
    with ir.InsertionPoint(mlir.terminator(condition)):
        going = stablehlo.and_(_test(loop), mlir.compare(list(condition.arguments)[-1], "LT", limit))
    mlir.return_instead(condition, [going])
    return loop


def _carrying(loop: Any, steps: Sequence[Callable[..., Any]]) -> Any:
    """The loop with more words of state, which start at 0."""
    condition, body = mlir.body(loop, 0), mlir.body(loop, 1)
    following = list(mlir.terminator(body).operands)
    for step in steps:
        condition.add_argument(_word(), ir.Location.unknown())
        with ir.InsertionPoint(mlir.terminator(body)):
            following.append(step(body.add_argument(_word(), ir.Location.unknown())))
    mlir.return_instead(body, following)
    with ir.InsertionPoint(loop):
        return _widened(loop, [mlir.integer(0)] * len(steps), len(steps))


def _widened(op: Any, operands: Sequence[Any], words: int) -> Any:
    """Replaces an op by one with its regions, more operands, and more results."""
    types = [*(x.type for x in op.results), *[_word()] * words]
    wider = ir.Operation.create(op.name, types, [*op.operands, *operands], regions=len(op.regions), ip=False)
    ir.InsertionPoint(op).insert(wider)
    for old, new in zip(op.regions, wider.regions):
        old.blocks[0].append_to(new)
    mlir.replace(op, list(wider.results)[: len(op.results)])
    return wider.operation
