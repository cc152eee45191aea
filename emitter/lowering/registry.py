"""How lowering rules are declared.

A rule takes an op's operands as values, and as keyword-only parameters whichever of these it wants: the op's
attributes (for a custom call or a composite, the entries of its configuration), `regions`, `types` (of the results),
`name` and `mesh`. It returns the results. The rule of a composite may return None, which stands for its decomposition.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from jax2tflite.emitter.ir import F32, DType, Shape, Value, b, dtypes

Function = TypeVar("Function", bound=Callable[..., Any])


class Unlowerable(Exception):
    """The op does not convert. The message gives the cause and a way around it."""


class ResultType(NamedTuple):
    shape: tuple[int | None, ...]
    dtype: DType


class Mesh(NamedTuple):
    devices: int
    named: Mapping[str, Any]
    """The module's meshes."""
    is_per_device: bool
    """Whether the op is inside a `shard_map`."""


class Region(Protocol):
    """Calling it builds its ops on the arguments. A region written for scalars takes arrays too."""

    def __call__(self, *arguments: Value) -> list[Value]: ...

    def returns_argument(self, position: int) -> bool: ...


Regions = Sequence[Region]
Types = Sequence[ResultType]


@dataclasses.dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    keywords: tuple[str, ...]

    def __call__(self, operands: Sequence[Value], options: Mapping[str, Any]) -> Sequence[Value] | None:
        results = self.function(*operands, **options)
        return [results] if isinstance(results, Value) else results


RULES: dict[str, Rule] = {}
"""Keyed by the op's name without `stablehlo.`, or by a custom call's or composite's target. It is the allow-list."""

FUNCTIONS: dict[str, Callable[..., Sequence[Value] | None]] = {}


def lowers(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        keywords = tuple(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
        RULES.update(dict.fromkeys(names, Rule(function, keywords)))
        return function

    return register


def lowers_function(*names: str) -> Callable[[Function], Function]:
    """Register a rule that replaces a whole function of JAX's own, in place of inlining it.

    It gets the body, as a region, and the operands, with any symbolic dimensions and the platform index in front.
    The name only says where to look. A user's function may have it too, so the rule checks the body's ops, and returns
    None to have it inlined.
    """

    def register(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def in_float32(function: Callable[..., Value]) -> Callable[..., Value]:
    """Compute a formula of several steps in float32, since a narrow float type would round after each."""

    @functools.wraps(function)
    def widened(*operands: Value) -> Value:
        dtype = operands[0].dtype
        if not dtypes.is_narrow_float(dtype):
            return function(*operands)
        return b.cast(function(*(b.cast(x, F32) for x in operands)), dtype)

    return widened


def sizes_of(x: Value) -> Shape:
    """The flattened elements of a tensor that holds a shape."""
    known = x.known
    if known is None:
        raise Unlowerable("Its shape depends on data. Make the shape static, or a function of the inputs' shapes.")
    return tuple(known.ravel().tolist())
