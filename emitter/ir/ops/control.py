"""Loops and branches. Their parts are ordinary inputs, and may use any outer value."""

from collections.abc import Callable, Sequence

from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dims import Shape
from jax2tflite.emitter.ir.dtypes import BOOL
from jax2tflite.emitter.ir.value import Type, Value


class Control(Value):
    """It has no value of its own: a `Result` picks each of its results."""

    @property
    def alternatives(self) -> tuple[Sequence[Value], Sequence[Value]]:
        """Each result is one of two values."""
        raise NotImplementedError

    def infer(self) -> Type:
        pairs = zip(*self.alternatives, strict=True)
        self.require(all(x.dtype == y.dtype and dims.may_equal(x.shape, y.shape) for x, y in pairs), "like results")
        return (), BOOL

    def results(self) -> list[Value]:
        return [Result(self, i) for i in range(len(self.alternatives[0]))]


class While(Control):
    """`condition` and `following` are functions of the variables."""

    initial: tuple[Value, ...]
    variables: tuple[Value, ...]
    condition: Value
    following: tuple[Value, ...]

    @property
    def alternatives(self) -> tuple[Sequence[Value], Sequence[Value]]:
        return self.initial, self.following

    def free_variables(self) -> frozenset[Value]:
        return super().free_variables().difference(self.variables)


class If(Control):
    """It computes only what the chosen side alone needs."""

    condition: Value
    if_true: tuple[Value, ...]
    if_false: tuple[Value, ...]

    @property
    def alternatives(self) -> tuple[Sequence[Value], Sequence[Value]]:
        return self.if_true, self.if_false


class Result(Value):
    control: Value
    index: int

    def infer(self) -> Type:
        assert isinstance(self.control, Control)
        like = self.control.alternatives[0][self.index]
        return like.shape, like.dtype


class Exchange(Value):
    """What a device of a mesh makes of every device's `x`. None is left once `meshes.on_first_device` has run."""

    x: Value
    shape: Shape
    rule: Callable[[Sequence[Value], int], Value]
