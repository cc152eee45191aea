"""The arithmetic of sliding windows."""

import dataclasses
from typing import Self

from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dims import Dim


@dataclasses.dataclass(frozen=True)
class Slide:
    """How a window slides along one axis, like XLA's `WindowDimension`. `low` and `high` are its padding."""

    size: Dim = 1
    stride: int = 1
    low: Dim = 0
    high: Dim = 0
    dilation: int = 1
    base_dilation: int = 1

    @property
    def extent(self) -> Dim:
        return (self.size - 1) * self.dilation + 1

    def count(self, length: Dim) -> Dim:
        dilated = dims.maximum((length - 1) * self.base_dilation + 1, 0)
        return dims.maximum((dilated + self.low + self.high - self.extent) // self.stride + 1, 0)

    def same(self, length: Dim) -> Self:
        """The same window with SAME padding."""
        total = dims.maximum((dims.ceil_div(length, self.stride) - 1) * self.stride + self.extent - length, 0)
        return dataclasses.replace(self, low=total // 2, high=total - total // 2)

    def is_same(self, length: Dim) -> bool:
        same = self.same(length)
        return dims.provably_equal(self.low, same.low) and dims.provably_equal(self.high, same.high)
