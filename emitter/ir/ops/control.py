"""Loops and branches. Their conditions and bodies are ordinary inputs, and may use any outer value."""

from collections.abc import Callable, Sequence

from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dims import Shape
from jax2tflite.emitter.ir.dtypes import BOOL
from jax2tflite.emitter.ir.value import Type, Value


class Control(Value):
    """A control-flow op has no value of its own: a `Result` picks each of its results."""

    @property
    def alternatives(self) -> tuple[Sequence[Value], Sequence[Value]]:
        """The two candidates for each result: a loop's initial and next values, or those of two branches."""
        raise NotImplementedError

    def infer(self) -> Type:
        pairs = zip(*self.alternatives, strict=True)
        self.require(all(x.dtype == y.dtype and dims.may_equal(x.shape, y.shape) for x, y in pairs), "like results")
        return (), BOOL

    def results(self) -> list[Value]:
        return [Result(self, i) for i in range(len(self.alternatives[0]))]


class While(Control):
    """`condition` and `following`, the values for the next iteration, are functions of `variables`."""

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
    """A value that only one branch needs is computed only if that branch is taken."""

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
    """A collective: `rule` gives a device's result from all devices' `x`. `meshes.on_first_device` removes it."""

    x: Value
    shape: Shape
    rule: Callable[[Sequence[Value], int], Value]
