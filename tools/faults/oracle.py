"""Decides whether a mutant changes a result. Its inputs, reference and comparison are not the parity check's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.runtimes import Binding, RunFailed, Worker
from jax2tflite.emitter.tflite import StoredModel
from tools.faults.programs import Program

_DRAWS, _SIZES = 60, (6, 1, 3)
_TOLERANCES = {"float16": 1e-2, "bfloat16": 4e-2}
_AWKWARD = (0, 1, -1, 0.5, -0.5, 1.5, 2, -2.5, 3, -3, 6, 20, 255, 1e-5, -1e-3)


class Oracle:
    """Keeps the inputs on which the original model matches jitted JAX. Unless `strict`, JAX must be finite too."""

    def __init__(self, program: Program, original: Path, worker: Worker) -> None:
        self._worker, random, function = worker, np.random.default_rng(1), jax.jit(program.function)
        self._cases: list[tuple[list[Array], list[Array]]] = []
        binding = _binding(original)
        for number in range(_DRAWS):
            size = _SIZES[number % len(_SIZES)]
            inputs = [_drawn(random, x.shape, x.dtype, program.is_strict) for x in program.arguments(size)]
            wanted = [np.asarray(x) for x in jax.tree.leaves(function(*inputs))]
            is_promised = program.is_strict or all(np.isfinite(x).all() for x in wanted)
            if is_promised and self._agrees(original, binding, inputs, wanted, share=1 / 4):
                self._cases.append((inputs, wanted))

    def sees_a_change(self, model: Path) -> bool:
        """Whether the model is outside the tolerance that the check promises, or does not run, on any of them."""
        binding = _binding(model)
        return not all(self._agrees(model, binding, *case, share=1) for case in self._cases)

    def _agrees(
        self, model: Path, binding: Binding, inputs: Sequence[Array], wanted: Sequence[Array], share: float
    ) -> bool:
        given = {
            name: x.astype(np.float32) if x.dtype.name == "bfloat16" else x for name, x in zip(binding.inputs, inputs)
        }
        try:
            got = self._worker.run(model, binding, given, delegated=True).outputs.values()
        except RunFailed:
            return False
        return all(_is_close(*pair, share) for pair in zip(got, wanted, strict=True))


def _binding(model: Path) -> Binding:
    subgraph, sides = StoredModel(model).ports("")
    inputs, outputs = ({str(i): index for i, index in enumerate(in_order)} for _, in_order in sides)
    return Binding(subgraph, inputs, outputs)


def _is_close(got: Array, want: Array, share: float) -> bool:
    if got.shape != want.shape or want.dtype.kind in "biu":
        return np.array_equal(got, want)
    tolerance = share * _TOLERANCES.get(want.dtype.name, 1e-3)
    got, want = got.astype(np.complex128), want.astype(np.complex128)
    sizes = abs(want[(abs(want) > 0) & (abs(want) < 1e30)])
    return np.allclose(got, want, tolerance, tolerance * (sizes.mean() if sizes.size else 0) + 1e-37, equal_nan=True)


def _drawn(random: np.random.Generator, shape: tuple[int, ...], dtype: Any, strict: bool) -> Array:
    kind = int(random.integers(5))
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < (0.5, 0.5, 0.1, 0.9, 0)[kind])
    if dtype.kind in "iu":
        least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
        if kind == 4:
            return np.asarray(random.choice(np.array([least, greatest, 0, 1, max(least, -1), 32], dtype), shape))
        reach = (2, 6, 40, greatest + 1)[kind]
        return np.asarray(random.integers(max(least, -reach), min(greatest, reach), shape, dtype, endpoint=True))
    if dtype.kind == "c":
        return np.asarray(_floats(random, shape, kind, strict) + 1j * _floats(random, shape, kind, False), dtype)
    return np.asarray(_floats(random, shape, kind, strict)).astype(dtype)


def _floats(random: np.random.Generator, shape: tuple[int, ...], kind: int, strict: bool) -> Any:
    normal = random.standard_normal(shape)
    if kind == 0:
        return random.choice([*_AWKWARD, *([np.nan, np.inf, -np.inf] if strict else [])], shape)
    if kind == 1:
        return np.where(random.random(shape[:-1] + (1,) * bool(shape)) < 0.3, 0, 2 * normal)
    return (abs(normal) if kind == 2 else normal) * 10 ** random.uniform(*((-5, 3.5) if kind == 3 else (-1, 1)))
