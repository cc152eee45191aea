"""The graph's node class. Each op is a subclass, whose fields are its operands and attributes.

A whole program is one acyclic graph, loop bodies and branches included. Values have no block or order until `schedule`
assigns them, so rewrites see through control flow, and loop-invariant code motion needs no pass of its own.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias, TypeVar, dataclass_transform, get_origin

import numpy as np

from jax2tflite.emitter import ir
from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dims import Dim, Shape
from jax2tflite.emitter.ir.dtypes import BOOL, DType, is_integer
from jax2tflite.schemas import Source

Array: TypeAlias = np.ndarray[Any, Any]
Operand: TypeAlias = Any  # a Value, a number, an array or a dimension
Values: TypeAlias = Sequence["Value"]
Type: TypeAlias = tuple[Shape, DType]

Node = TypeVar("Node")

SMALL = 16384
"""Constants of up to this many elements are folded eagerly, even if the file grows by it."""
_REQUIRED = object()


class KeepsNan(enum.IntEnum):
    """Where an op's kernel can be relied on to propagate NaN. Each level includes the one before."""

    NEVER = 0
    IN_XNNPACK = 1
    """In the XNNPACK of a current LiteRT, on x86-64 and on ARM64."""
    ON_CPUS = 2
    """Also in LiteRT's builtin kernels."""
    ALWAYS = 3
    """On any runtime that has NaN."""


class Origin(Protocol):
    """The op of the artifact that a value was derived from, with its source location."""

    @property
    def op(self) -> str: ...

    @property
    def source(self) -> Source: ...

    @property
    def module(self) -> tuple[str, ...]: ...


@dataclasses.dataclass
class Workspace:
    simpler: Callable[[Value], Value | None]
    """The simplifier, which is tried on each new value."""
    made: dict[object, Value] = dataclasses.field(default_factory=dict)
    origin: Origin | None = None


WORKSPACE: ContextVar[Workspace] = ContextVar("workspace")


@contextlib.contextmanager
def with_origin(origin: Origin | None) -> Iterator[None]:
    space = WORKSPACE.get()
    previous, space.origin = space.origin, origin
    try:
        yield
    finally:
        space.origin = previous


class _Field(NamedTuple):
    name: str
    kind: Any
    default: Any
    is_keyword: bool


def _operator(op: str, swapped: bool = False) -> Callable[..., Value]:
    """An operator method. The op is given by name, since it subclasses `Value` and so is not defined yet."""
    return lambda *operands: ir.apply(getattr(ir.ops, op), *(reversed(operands) if swapped else operands))


@dataclass_transform(eq_default=False)
class Value:
    """One op and its result. Operators build further values, except `==`, which stays identity.

    An op is declared and matched like a dataclass. Calling it checks the fields, and returns the workspace's one value
    with those fields (hash-consing, which eliminates common subexpressions), or an equal, simpler value of any op.
    """

    shape: Shape
    dtype: DType
    inputs: tuple[Value, ...]
    """All operands, in the order of the fields."""
    origin: Origin | None
    height: int
    """The length of the longest path to a leaf."""
    free: frozenset[Value]
    """The free variables: the loop variables that this value depends on, other than those of loops inside it."""
    is_fixed: bool
    """Whether this is a constant expression, which `evaluate` can compute, even if it is too large to store."""
    bounds: tuple[Dim, Dim] | None = None
    """The cached result of `ranges.bounds`."""
    facts: ir.Facts | None = None
    """For a constant, the cached result of `analysis`."""

    name: ClassVar[str]
    numpy: ClassVar[Callable[..., Any]]
    """Takes an array for each operand, and then the attributes by name."""
    keeps_nan: ClassVar[KeepsNan] = KeepsNan.NEVER
    """An op that declares nothing gets a guard wherever NaN can reach it."""
    is_constant: ClassVar[bool] = False
    is_distinct: ClassVar[bool] = False
    """Whether each call makes a new value, even with equal fields."""
    is_evaluable: ClassVar[bool] = False
    _fields: ClassVar[list[_Field]]
    _positional: ClassVar[tuple[str, ...]]
    _defaults: ClassVar[dict[str, Any]]
    _operands: ClassVar[dict[str, bool]]
    """Maps each operand field to whether it holds a tuple of values."""
    __array_ufunc__ = None

    def __init_subclass__(cls, kw_only: bool = False, **traits: Any) -> None:
        """Other keywords of the class statement become class attributes, so that a simple op takes one line."""
        for name, trait in traits.items():
            setattr(cls, name, trait)
        kinds = {name: kind for name, kind in inspect.get_annotations(cls).items() if get_origin(kind) is not ClassVar}
        own = [_Field(name, kind, vars(cls).get(name, _REQUIRED), kw_only) for name, kind in kinds.items()]
        inherited = [field for base in reversed(cls.__bases__) for field in getattr(base, "_fields", ())]
        cls._fields = sorted([*inherited, *own], key=lambda field: field.is_keyword)
        cls._positional = tuple(field.name for field in cls._fields if not field.is_keyword)
        cls._defaults = {field.name: field.default for field in cls._fields}
        cls._operands = {x.name: x.kind is not Value for x in cls._fields if x.kind in (Value, tuple[Value, ...])}
        cls.__match_args__ = cls._positional  # type: ignore[misc, attr-defined, unused-ignore]
        cls.name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()
        cls.is_evaluable = cls.evaluate is not Value.evaluate or hasattr(cls, "numpy")

    def __new__(cls, *positional: Any, **named: Any) -> Any:
        fields = cls._defaults | dict(zip(cls._positional, positional)) | named
        if len(fields) > len(cls._defaults) or len(positional) > len(cls._positional):
            raise TypeError(f"{cls.name} takes {', '.join(cls._defaults)}, and got {positional} and {named}")
        if lacking := [name for name, field in fields.items() if field is _REQUIRED]:
            raise TypeError(f"{cls.name} lacks its {lacking[0]}")
        inputs = list[Value]()
        for name, is_several in cls._operands.items():
            inputs += fields[name] if is_several else [fields[name]]
        return cls._made(fields, tuple(inputs))

    @classmethod
    def _made(cls, fields: dict[str, Any], inputs: tuple[Value, ...]) -> Value:
        space = WORKSPACE.get()
        if cls.is_distinct:
            return cls._new(fields, inputs, space.origin)
        key = (cls, *fields.values())
        if (found := space.made.get(key)) is None:
            node = cls._new(fields, inputs, space.origin)
            found = space.made[key] = space.simpler(node) or node
        return found

    @classmethod
    def _new(cls, fields: dict[str, Any], inputs: tuple[Value, ...], origin: Origin | None) -> Self:
        node, height, is_computable = object.__new__(cls), 0, cls.is_evaluable
        for x in inputs:
            height, is_computable = max(height, x.height), is_computable and x.is_fixed
        node.__dict__ = fields
        node.inputs, node.origin, node.height = inputs, origin, height + 1
        node.shape, node.dtype = node.infer()
        node.free = node.free_variables()
        node.is_fixed = cls.is_constant or (is_computable and dims.is_static(node.shape))
        return node

    def infer(self) -> Type:
        """The result's shape and type: by default the fields of those names, or else those of the first input.

        Raises `TypeError` if the fields do not go together.
        """
        shaped, typed = (self if name in self._defaults else self.inputs[0] for name in ("shape", "dtype"))
        return shaped.shape, typed.dtype

    def evaluate(self, *arrays: Any, **_: Any) -> Any:
        """The op's meaning in NumPy, on an array for each input. Without this or `numpy`, it is never folded."""
        return type(self).numpy(*arrays[: len(arrays) - len(getattr(self, "size_operands", ()))], **self.attributes)

    def require(self, holds: object, what: str) -> None:
        if not holds:
            raise TypeError(f"{self.name} needs {what}: {self.fields}")

    def free_variables(self) -> frozenset[Value]:
        free: frozenset[Value] = frozenset()
        for x in self.inputs:
            if x.free and x.free is not free:
                free = free | x.free if free else x.free
        return free

    def replace(self, **changes: Any) -> Value:
        """The same op with other fields."""
        fields = self.fields
        return self if fields | changes == fields else type(self)(**fields | changes)

    def on(self, inputs: Iterable[Value], **changes: Any) -> Value:
        """The same op applied to other inputs, of which there must be as many."""
        inputs = tuple(inputs)
        if inputs == self.inputs and not changes:
            return self
        self.require(len(inputs) == len(self.inputs), "as many inputs as it had")
        fields, rest = self.fields, iter(inputs)
        for name, is_several in self._operands.items():
            fields[name] = tuple(itertools.islice(rest, len(fields[name]))) if is_several else next(rest)
        return type(self)(**fields | changes) if changes else self._made(fields, inputs)

    @property
    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._defaults}

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._defaults if name not in self._operands}

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def is_small(self) -> bool:
        return dims.is_static(self.shape) and self.size <= SMALL

    @property
    def is_discrete(self) -> bool:
        return self.dtype == BOOL or is_integer(self.dtype)

    @property
    def known(self) -> Array | None:
        """The elements, if they are known at compile time. Symbolic dimensions make it an array of objects."""
        return None

    @property
    def data(self) -> Array:
        """The elements, which must be known."""
        known = self.known
        assert known is not None, self
        return known

    @property
    def scalar(self) -> Any:
        """The number that every element is known to equal, or None."""
        return None

    def __repr__(self) -> str:
        return f"<{self.name} {self.dtype}{list(self.shape)}>"

    __add__, __radd__ = _operator("Add"), _operator("Add", swapped=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swapped=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swapped=True)
    __floordiv__, __mod__ = _operator("FloorDiv"), _operator("FloorMod")
    __neg__, __abs__, __invert__ = _operator("Neg"), _operator("Abs"), _operator("Not")
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")
    __lshift__, __rshift__ = _operator("ShiftLeft"), _operator("ShiftRight")
    __lt__, __gt__ = _operator("Less"), _operator("Less", swapped=True)
    __le__, __ge__ = _operator("LessEqual"), _operator("LessEqual", swapped=True)


def walk(results: Iterable[Value], stop: Callable[[Value], bool] | None = None) -> list[Value]:
    """Every value that `results` depend on, in topological order. Where `stop` holds, the walk is pruned."""
    order: list[Value] = []
    seen: set[Value] = set()
    stack: list[tuple[Value | None, Iterator[Value]]] = [(None, iter(results))]
    while stack:
        node, pending = stack[-1]
        for x in pending:
            if x not in seen:
                seen.add(x)
                if not (stop and stop(x)):
                    stack.append((x, iter(x.inputs)))
                    break
        else:
            stack.pop()
            if node:
                order.append(node)
    return order


def reachable(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """The `starts`, and all that `neighbours` leads to from them, in a graph of any kind."""
    found, pending = set[Node](), list(starts)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += neighbours(node)
    return found
