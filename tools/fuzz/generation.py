"""Writes the program of a seed. Each step is traced as it is written, which gives its type or rejects it."""

import dataclasses
import itertools
import random
import string
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tools.fuzz import inputs
from tools.fuzz.programs import Program, Shape, namespace, symbolic
from tools.fuzz.vocabulary import CHOICES, FAMILIES, TRANSFORMS

_SAMPLES = 4
_MOST_ELEMENTS = 4096
_DTYPES = {"f": "float32", "i": "int32", "j": "int32", "m": "bool", "p": "bool"}


def generate(seed: int, sizes: Sequence[Mapping[str, int]], finite: bool) -> Program:
    """It has samples for each of `sizes`, whose keys are the symbolic sizes that it may use."""
    rng, arrays = random.Random(seed), np.random.default_rng(seed)
    while True:
        writer = _Writer(rng, list(sizes[0]))
        jax.eval_shape(writer.write)
        samples = [
            {
                name: inputs.draw(arrays, dtype, _sized(shape, each), plain=not i, finite=finite)
                for name, (shape, dtype) in writer.arguments.items()
            }
            for each in sizes
            for i in range(_SAMPLES - len(sizes) + 1)
        ]
        shapes = {name: shape for name, (shape, _) in writer.arguments.items()}
        program = Program("\n".join(writer.main.lines), shapes, samples).pruned()
        if program.shapes and program.is_valid():
            return program


def _sized(shape: Shape, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[size] if isinstance(size, str) else size for size in shape)


@dataclasses.dataclass
class _Block:
    """The body of a function."""

    visible: list[str]
    """The names in scope, newest last."""
    depth: int = 0
    lines: list[str] = dataclasses.field(default_factory=list)


class _Writer:
    def __init__(self, rng: random.Random, symbols: list[str]) -> None:
        self.rng, self.symbols, self.numbers = rng, symbols, itertools.count()
        self.scope = namespace()
        self.arguments: dict[str, tuple[Shape, str]] = {}
        self.main = _Block([])
        # A program that keeps to a few families is likelier to hold the neighbours that a rewrite looks for.
        self.weights = {name: rng.choice([1, 1, 8]) for name in FAMILIES} | {x: rng.choice([0, 3]) for x in TRANSFORMS}

    def write(self) -> None:
        rng, block = self.rng, self.main
        rank = 4 if self.weights["images"] > 1 and rng.random() < 0.6 else rng.choice([1, 2, 2, 2, 3, 3, 5])
        shape: list[int | str] = [rng.choice([1, 2, 3, 4, 4, 5, 8][: 3 if rank == 5 else 7]) for _ in range(rank)]
        for symbol in self.symbols:
            shape[rng.randrange(max(rank - rng.choice([0, 1, 1]), 1))] = symbol
        block.visible.append(self.argument(tuple(shape), rng.choice(["float32"] * 6 + ["int32", "int32", "bool"])))
        self.extend(block, rng.choice([2, 2, 2, 3, 3, 3, 4, 4, 5, 7]))
        text = "\n".join(block.lines)
        results = [name for name in block.visible[1:] if text.count(name) == 1 or rng.random() < 0.1]
        block.lines.append(f"return ({''.join(f'{name}, ' for name in results)})")

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self.numbers):02}"

    def argument(self, shape: Shape, dtype: str) -> str:
        name = self.name("x")
        self.arguments[name], self.scope[name] = (shape, dtype), jnp.zeros(symbolic(shape), dtype)
        return name

    def extend(self, block: _Block, steps: int) -> None:
        goal = len(block.visible) + steps
        for _ in range(4 * steps):
            if len(block.visible) < goal:
                self.step(block)

    def step(self, block: _Block) -> None:
        rng = self.rng
        x = block.visible[-1] if block.depth or rng.random() < 0.8 else rng.choice(block.visible)
        families, value = FAMILIES | (TRANSFORMS if block.depth < 2 else {}), self.scope[x]
        fitting = [
            name for name, each in families.items() if value.dtype.kind in each.kinds and value.ndim in each.ranks
        ]
        (family,) = rng.choices(fitting, [self.weights[name] for name in fitting])
        template, name = rng.choice(families[family].expressions), self.name("v")
        lines: list[str] = []
        try:
            holes = dict.fromkeys(hole for _, hole, _, _ in string.Formatter().parse(template) if hole)
            axis = rng.randrange(value.ndim or 1)
            expression = template.format_map({hole: self.filling(hole, x, axis, block, lines) for hole in holes})
            exec("\n".join(lines := [*lines, f"{name} = {expression}"]), self.scope)
        except Exception:  # JAX has many ways to reject an operand
            return
        result = self.scope[name]
        static_size = np.prod([size if isinstance(size, int) else 4 for size in result.shape])
        if result.dtype.kind in "fiub" and result.ndim <= 6 and 0 < static_size <= _MOST_ELEMENTS:
            block.lines += lines
            block.visible.append(name)

    def filling(self, hole: str, x: str, axis: int, block: _Block, lines: list[str]) -> object:
        rng, value = self.rng, self.scope[x]
        match hole:
            case "x":
                return x
            case "y" | "z" | "f" | "i" | "m":
                return self.partner(x, value.shape, _DTYPES.get(hole, value.dtype.name), block)
            case "j" | "p":
                return self.partner(x, (), _DTYPES[hole], block)
            case "a":
                return axis
            case "n":
                return f"{x}.shape[{axis}]"
            case "order":
                return rng.sample(range(value.ndim), value.ndim)
            case "g" | "h" | "row" | "next_row":
                return self.function(value[0] if "row" in hole else value, hole in ("h", "next_row"), block, lines)
        return rng.choice(CHOICES[hole])

    def partner(self, x: str, shape: tuple[Any, ...], dtype: str, block: _Block) -> str:
        """Another value that broadcasts to the shape, or a new argument that does."""

        def fits(y: Any) -> bool:
            sizes = zip(y.shape[::-1], shape[::-1])
            return y.dtype == dtype and y.ndim <= len(shape) and all(own in (1, size) for own, size in sizes)

        rng = self.rng
        known = [
            name for name in dict.fromkeys([*block.visible, *self.arguments]) if name != x and fits(self.scope[name])
        ]
        if known and rng.random() < 0.7:
            return rng.choice(known)
        sizes = [size if isinstance(size, int) else str(size) if str(size) in self.symbols else 1 for size in shape]
        if rng.random() < 0.3:
            sizes = [rng.choice([1, size]) for size in sizes[rng.randint(0, len(sizes)) :]]
        return self.argument(tuple(sizes), dtype)

    def function(self, like: Any, keeps_type: bool, outer: _Block, lines: list[str]) -> str:
        """Adds its definition to `lines`. It may read the outer values."""
        name, parameter = self.name("g"), self.name("u")
        self.scope[parameter] = like
        block = _Block([*outer.visible, parameter], outer.depth + 1)
        self.extend(block, self.rng.choice([1, 1, 2, 2, 3]))
        result = block.visible[-1]
        if keeps_type and self.scope[result].shape != like.shape:
            result = f"({parameter} + {result}.sum())"
        if keeps_type and eval(result, self.scope).dtype != like.dtype:
            result = f"{result}.astype('{like.dtype}')"
        lines += [f"def {name}({parameter}):", *(f"    {line}" for line in (*block.lines, f"return {result}"))]
        return name
