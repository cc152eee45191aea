"""The sizes that an artifact's symbolic dimensions may take."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jax2tflite.emitter.ir import Array, Value, dims, evaluate, walk
from jax2tflite.emitter.ir.ops import LessEqual, Sizes

_FARTHEST_BOUND = 1 << 16


class Constraints:
    """JAX's shape assertions, which include the user's constraints, and a preference for non-empty tensors."""

    def __init__(self, names: Sequence[str], assertions: Sequence[tuple[Value, str]], values: Iterable[Value]) -> None:
        self.names = list(names)
        self._assertions = [(test, message) for test, message in assertions if not test.scalar]
        self._sizes = {size for x in values for size in x.shape if dims.is_symbolic(size)}
        self._sizes -= {size for size in self._sizes if not set(dims.variables(size)) <= set(names)}  # of a refused op
        tests = walk(test for test, _ in self._assertions)
        self._operands = [x for x in tests if isinstance(x, Sizes)]
        written = f"{self._sizes} {[x.known for x in tests if x.known is not None]}"
        numbers = {int(number) for number in re.findall(r"\b\d+\b", written)}
        self._candidates = sorted({*range(1, 65), *(n + step for n in numbers for step in (0, 1))} - {0})

    def violated(self, sizes: Mapping[str, int]) -> list[str]:
        """JAX's message for each assertion that these sizes fail."""
        given: dict[Value, Array] = {
            x: np.array([dims.evaluate(size, sizes) for size in x.sizes]).reshape(x.shape) for x in self._operands
        }
        holds = evaluate((test for test, _ in self._assertions), given)
        return [message for ok, (_, message) in zip(holds, self._assertions) if not ok]

    @property
    def least(self) -> dict[str, int]:
        """For each variable that an assertion holds above 1, the least that it may be."""
        found = dict[str, int]()
        for test, _ in self._assertions:
            if isinstance(test, LessEqual) and all(x.known is not None for x in test.inputs):
                margin = test.y.data.item() - test.x.data.item()
                if len(names := dims.variables(margin)) == 1:
                    allowed = (n for n in range(1, _FARTHEST_BOUND) if dims.evaluate(margin, {names[0]: n}) >= 0)
                    found[names[0]] = max(found.get(names[0], 1), next(allowed, 1))
        return {name: size for name, size in found.items() if size > 1}

    def near(self, target: Mapping[str, int]) -> dict[str, int] | None:
        """Allowed sizes, as close to the target ones as a search finds. None if it finds none."""
        for floor in (1, 2, 4, 8, 16, 64, 256):
            sizes = self._improved({name: max(target.get(name, 1), floor) for name in self.names})
            if not self.violated(sizes):
                return sizes
        return None

    def enlarged(self, sizes: Mapping[str, int]) -> Mapping[str, int]:
        """These sizes or a small multiple, whichever leaves the fewest axes of one element after strided layers."""
        larger = (self.near({name: size * times for name, size in sizes.items()}) for times in (2, 4))

        def single(each: Mapping[str, int]) -> int:
            return sum(dims.evaluate(size, each) == 1 for size in self._sizes)

        return min([sizes, *filter(None, larger)], key=single) if single(sizes) else sizes

    def _violations(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        return len(self.violated(sizes)), sum(dims.evaluate(size, sizes) < 1 for size in self._sizes)

    def _improved(self, sizes: dict[str, int]) -> dict[str, int]:
        """Changes one size at a time, for as long as that reduces the violations."""
        while (count := self._violations(sizes)) != (0, 0):
            changes = [(name, size) for name in self.names for size in self._candidates]
            changes.sort(key=lambda change: abs(change[1] - sizes[change[0]]))
            changed = (sizes | {name: size} for name, size in changes)
            if (better := next((each for each in changed if self._violations(each) < count), None)) is None:
                break
            sizes = better
        return sizes
