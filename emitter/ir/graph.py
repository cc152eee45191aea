"""The graph: immutable values, each made once by `make`, which simplifies and folds as it builds.

A whole program is one acyclic graph, loop bodies and branches included. Nothing in it has a place or an order until
`schedule` gives it one, so a rewrite sees through control flow, and what a loop does not change leaves it unasked.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Protocol, TypeAlias

import numpy as np

from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.ir.dims import Dim, Shape
from jax2tflite.emitter.ir.dtypes import BOOL, DType, is_complex, is_float, is_integer
from jax2tflite.schemas.problem import Source

Array: TypeAlias = np.ndarray[Any, Any]
Operand: TypeAlias = Any  # a Value, a number, an array or a dimension

SMALL = 16384
"""Constants of up to this many elements are computed at once, whether or not the file grows by it."""
_VIEWS = ("transpose", "slice", "reshape")


class Origin(Protocol):
    """The op of the artifact on whose behalf a value was made."""

    @property
    def op(self) -> str: ...

    @property
    def source(self) -> Source: ...


@dataclasses.dataclass(frozen=True)
class Op:
    """`infer` and `evaluate` take the inputs, as values and as arrays, and then the attributes by name."""

    infer: Callable[..., tuple[Shape, DType]]
    evaluate: Callable[..., Any] | None = None
    elementwise: bool = False


OPS: dict[str, Op] = {}
Simplifier: TypeAlias = "Callable[[Value], Value | None]"
SIMPLIFIERS: dict[tuple[str, bool], list[Simplifier]] = defaultdict(list)


class Value:
    """One op and its result. Operators build further values, except `==`, which stays identity."""

    __slots__ = ("attrs", "bounds", "dtype", "free", "inputs", "is_fixed", "op", "origin", "shape")
    __array_ufunc__ = None

    def __init__(self, op: str, inputs: tuple[Value, ...], attrs: dict[str, Any], shape: Shape, dtype: DType) -> None:
        self.op, self.inputs, self.attrs, self.shape, self.dtype = op, inputs, attrs, shape, dtype
        self.origin = _workspace.get().origin
        self.bounds: tuple[Dim, Dim] | None = None
        self.free: frozenset[Value] = _free_variables(self)
        # Whether `evaluate` can compute it from constants alone, even if it is too large to be stored as one.
        self.is_fixed: bool = op == "constant" or (
            op in OPS and bool(OPS[op].evaluate) and all(x.is_fixed for x in inputs) and dims.is_static(shape)
        )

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
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def data(self) -> Array:
        """A constant's elements. A large one that is derived from others is computed anew each time."""
        if recipe := self.attrs.get("recipe"):
            return compute(recipe, *(_elements(x) for x in recipe.inputs))
        return self.attrs["data"]

    @property
    def known(self) -> Array | None:
        """The elements, if they are known now. Those that depend on symbolic dimensions come as objects."""
        return _elements(self) if _is_known(self) else None

    @property
    def scalar(self) -> Any:
        """The number that every element is known to equal, or None."""
        x = self.inputs[0] if self.op == "broadcast" else self
        return x.data.item() if x.is_constant and x.size == 1 else None

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> bool:
        return True

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply("div", other, self)

    def __floordiv__(self, other: Operand) -> Value:
        return apply("floor_div", self, other)

    def __mod__(self, other: Operand) -> Value:
        return apply("floor_mod", self, other)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return apply("not", self)

    def __and__(self, other: Operand) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return apply("xor", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return apply("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return apply("shift_right", self, other)

    def __lt__(self, other: Operand) -> Value:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply("less_equal", other, self)


@dataclasses.dataclass
class _Workspace:
    made: dict[Hashable, Value] = dataclasses.field(default_factory=dict)
    origin: Origin | None = None
    simplifying: bool = True


_workspace: ContextVar[_Workspace] = ContextVar("workspace")


@contextlib.contextmanager
def workspace(*, simplifying: bool = True) -> Iterator[None]:
    """Values are built inside one of these. Legalization turns `simplifying` off, since that would undo its work."""
    token = _workspace.set(_Workspace(simplifying=simplifying))
    try:
        yield
    finally:
        _workspace.reset(token)


@contextlib.contextmanager
def on_behalf_of(origin: Origin | None) -> Iterator[None]:
    space = _workspace.get()
    previous, space.origin = space.origin, origin
    try:
        yield
    finally:
        space.origin = previous


def simplifies(*ops: str, always: bool = False) -> Callable[[Simplifier], Simplifier]:
    """Register a rule that `make` tries on each new value of these ops. It returns an equal value, or None.

    `always` is for one that cannot undo a legalization.
    """

    def register(rule: Simplifier) -> Simplifier:
        for op in ops:
            for simplifying in {True, not always}:
                SIMPLIFIERS[op, simplifying].append(rule)
        return rule

    return register


def make(op: str, *inputs: Value, **attrs: Any) -> Value:
    space = _workspace.get()
    key = (op, inputs, *sorted(attrs.items()))
    if (found := space.made.get(key)) is None:
        node = Value(op, inputs, attrs, *OPS[op].infer(*inputs, **attrs))
        found = space.made[key] = _reduced(node, space.simplifying)
    return found


def _reduced(node: Value, simplifying: bool) -> Value:
    if 0 in node.shape and dims.is_static(node.shape):
        return constant(np.zeros(node.shape, node.dtype))
    if 0 in node.shape and node.op != "broadcast" and simplifying:
        return make("broadcast", constant(0, node.dtype), shape=node.shape)
    if folded := _folded(node):
        return folded
    for rule in SIMPLIFIERS[node.op, simplifying]:
        if simpler := rule(node):
            return simpler
    return node


def constant(data: Operand, dtype: DType | None = None) -> Value:
    """A constant or, if any element is a symbolic dimension, a tensor of sizes."""
    array = np.asarray(data, object if dims.is_symbolic(data) else None)
    if array.dtype == object and not dims.is_static(array.flat):
        assert dtype is not None
        return make("sizes", sizes=tuple(array.flat), shape=array.shape, dtype=dtype)
    if dtype is not None and array.dtype != dtype:
        with np.errstate(all="ignore"):
            array = (np.array(array.tolist()) if array.dtype == object else array).astype(dtype)
    content = array.tobytes() if array.size <= SMALL else (array.ctypes.data, array.strides)
    made, key = _workspace.get().made, (array.dtype, array.shape, content)
    if key not in made:
        made[key] = Value("constant", (), {"data": array}, array.shape, array.dtype)
    return made[key]


def placeholder(op: str, shape: Shape, dtype: DType, **attrs: Any) -> Value:
    """An `input` of the program, or a `variable` of a loop. Each is distinct from every other."""
    return Value(op, (), attrs, tuple(shape), dtype)


def as_value(x: Operand, dtype: DType) -> Value:
    if isinstance(x, Value):
        return x
    if dims.is_symbolic(x):
        return make("cast", constant(x, np.dtype(np.int32)), dtype=dtype)
    return constant(x, dtype)


def apply(op: str, *operands: Operand, **attrs: Any) -> Value:
    """An elementwise op with NumPy's broadcasting. Numbers take the type of the last value."""
    dtype = [x.dtype for x in operands if isinstance(x, Value)][-1]
    values = [as_value(x, dtype) for x in operands]
    rank = max(x.rank for x in values)
    aligned = (make("reshape", x, shape=(1,) * (rank - x.rank) + x.shape) if 0 < x.rank < rank else x for x in values)
    return make(op, *aligned, **attrs)


def compute(node: Value, *arrays: Array) -> Array:
    """What `node` gives for these inputs."""
    evaluate = OPS[node.op].evaluate
    assert evaluate is not None, node
    with np.errstate(all="ignore"):
        return np.asarray(evaluate(*arrays, **node.attrs)).astype(node.dtype, copy=False)


def _is_known(x: Value) -> bool:
    return x.op in ("constant", "sizes") or (x.op == "broadcast" and _is_known(x.inputs[0]) and dims.is_static(x.shape))


def _elements(x: Value) -> Array:
    if x.op == "broadcast":
        return np.broadcast_to(_elements(x.inputs[0]), x.shape)
    return np.array(x.attrs["sizes"], object).reshape(x.shape) if x.op == "sizes" else x.data


def _folded(node: Value) -> Value | None:
    """The constant that `node` equals, unless that would make the file much larger."""
    if node.op == "broadcast" or not OPS[node.op].evaluate or not dims.is_static(node.shape):
        return None
    if node.op == "iota":
        return constant(compute(node)) if node.is_small else None
    if node.op in ("max", "min") and node.inputs[0].size == 0:
        return None  # NumPy has no answer, and a simplifier has
    if not all(x.is_constant for x in node.inputs):
        # A simplifier moves a broadcast past most ops. A concatenation has to take it as it is.
        stored = (x.inputs[0] if x.op == "broadcast" else x for x in node.inputs)
        if node.op != "concatenate" or not node.is_small or not all(x.is_constant for x in stored):
            return None
    if node.op in _VIEWS and (recipe := node.inputs[0].attrs.get("recipe")) and _is_uniform(recipe):
        # Views go first. There two transposes cancel, and a slice of a stack does not compute the whole stack.
        parts = (make(node.op, x, **node.attrs) if x.rank else x for x in recipe.inputs)
        return make(recipe.op, *parts, **recipe.attrs)
    if node.is_small or _is_view(node):
        return constant(compute(node, *map(_elements, node.inputs)))
    moves_only = node.op in ("reshape", "transpose", "slice", "reverse", "concatenate", "gather")
    # Integers that feed arithmetic are packed or quantized weights, which are meant to stay small.
    inexact = all(is_float(x.dtype) or is_complex(x.dtype) or x.is_small for x in node.inputs)
    if (moves_only or inexact) and node.size <= sum(x.size for x in node.inputs):
        return Value("constant", (), {"recipe": node}, node.shape, node.dtype)
    return None


def _is_uniform(node: Value) -> bool:
    return OPS[node.op].elementwise and all(x.shape in ((), node.shape) for x in node.inputs)


def _is_view(node: Value) -> bool:
    if node.op not in _VIEWS or "data" not in node.inputs[0].attrs:
        return False
    try:
        return node.op != "reshape" or node.inputs[0].data.reshape(node.shape, copy=False) is not None
    except ValueError:
        return False


def _free_variables(node: Value) -> frozenset[Value]:
    """The loop variables that `node` depends on, without those of loops that end inside it."""
    if node.op == "variable":
        return frozenset([node])
    free: frozenset[Value] = frozenset()
    for x in node.inputs:
        if x.free and x.free is not free:
            free = free | x.free if free else x.free
    if node.op == "while":
        count = len(node.inputs) // 3
        return free.difference(node.inputs[count : 2 * count])
    return free


def is_discrete(x: Value) -> bool:
    return x.dtype == BOOL or is_integer(x.dtype)


def walk(results: Iterable[Value], stop: Callable[[Value], bool] | None = None) -> list[Value]:
    """Every value that `results` depend on, inputs first. A value for which `stop` holds is left out, unvisited."""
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


def evaluate(results: Iterable[Value], given: Mapping[Value, Array]) -> list[Array]:
    """Run part of a graph in NumPy, from the values in `given`."""
    results, arrays = list(results), dict(given)
    for node in walk(results, given.__contains__):
        arrays[node] = node.data if node.is_constant else compute(node, *(arrays[x] for x in node.inputs))
    return [arrays[x] for x in results]
