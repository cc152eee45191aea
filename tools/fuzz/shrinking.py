"""Makes a failing program smaller, one edit at a time, for as long as it fails."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from tools.fuzz.evaluation import Evaluation
from tools.fuzz.programs import Program


def shrink(program: Program, fails: Callable[[Program], bool]) -> Program:
    tried = {str(program)}

    def is_better(candidate: Program) -> bool:
        is_new = (text := str(candidate)) not in tried
        tried.add(text)
        return is_new and bool(candidate.shapes) and candidate.is_valid() and fails(candidate)

    for edits in (_fewer_samples, _one_result, _static, _computed_ahead, _simpler, _computed_ahead, _shorter_axes):
        while smaller := next(filter(is_better, map(Program.pruned, edits(program))), None):
            program = smaller
    return program


def _fewer_samples(program: Program) -> Iterator[Program]:
    if half := len(program.samples) // 2:
        yield replace(program, samples=program.samples[:half])
        yield replace(program, samples=program.samples[half:])


def _assignments(program: Program) -> dict[str, ast.Assign]:
    return {ast.unparse(x.targets[0]): x for x in ast.parse(program.body).body if isinstance(x, ast.Assign)}


def _returning(program: Program, name: str) -> Program:
    return replace(program, body=f"{program.body.rpartition('return')[0]}return ({name},)")


def _one_result(program: Program) -> Iterator[Program]:
    return (_returning(program, name) for name in _assignments(program))


def _static(program: Program) -> Iterator[Program]:
    if len(program.samples) == 1:
        yield replace(program, shapes={name: program.samples[0][name].shape for name in program.shapes})


def _computed_ahead(program: Program) -> Iterator[Program]:
    """A value becomes an argument, unless that would bring in a NaN or an infinity."""
    for name, assignment in reversed(_assignments(program).items()):
        part, lines = _returning(program, name), program.body.splitlines()
        (spec,) = part.function.eval_shape(*program.specs)
        values = [Evaluation(part, call).results[0] for call in program.calls]
        if all(np.isfinite(x).all() for x in values):
            del lines[assignment.lineno - 1]
            shape = tuple(size if isinstance(size, int) else str(size) for size in spec.shape)
            samples = [{**sample, name: x} for sample, x in zip(program.samples, values)]
            yield Program("\n".join(lines), {**program.shapes, name: shape}, samples)


def _simpler(program: Program) -> Iterator[Program]:
    """Replaces an expression with one of its subexpressions."""
    lines = program.body.splitlines()
    for node in ast.walk(ast.parse(program.body)):
        if isinstance(node, ast.Call | ast.BinOp | ast.UnaryOp | ast.Subscript):
            line = lines[node.lineno - 1]
            for part in _parts(node):
                edited = f"{line[: node.col_offset]}({ast.unparse(part)}){line[node.end_col_offset :]}"
                yield replace(program, body="\n".join([*lines[: node.lineno - 1], edited, *lines[node.lineno :]]))


def _parts(node: ast.expr) -> list[ast.expr]:
    """The subexpressions that read one of the program's values."""
    children = [x.value if isinstance(x, ast.Attribute) else x for x in ast.iter_child_nodes(node)]
    reading = (x for x in children if any(isinstance(y, ast.Name) and y.id[-1].isdigit() for y in ast.walk(x)))
    return [x for x in reading if isinstance(x, ast.expr)]


def _shorter_axes(program: Program) -> Iterator[Program]:
    """Axes are halved together, so that they still agree: those that broadcasting lines up, or all of one length."""
    sizes = {(name, i - len(shape)): size for name, shape in program.shapes.items() for i, size in enumerate(shape)}
    lengths = {place: size for place, size in sizes.items() if isinstance(size, int) and size > 1}
    for (_, axis), length in sorted(lengths.items(), key=lambda each: -each[1]):
        alike = [place for place in lengths if lengths[place] == length]
        for places in (alike, [place for place in alike if place[1] == axis]):
            for kept in (range(length // 2), range(length // 2, length)):
                yield _cut(program, places, kept)


def _cut(program: Program, places: list[tuple[str, int]], kept: range) -> Program:
    shapes, samples = {name: list(x) for name, x in program.shapes.items()}, [dict(x) for x in program.samples]
    for name, axis in places:
        shapes[name][axis] = len(kept)
        for sample in samples:
            sample[name] = sample[name].take(kept, axis)
    return Program(program.body, {name: tuple(x) for name, x in shapes.items()}, samples)
