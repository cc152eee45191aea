"""Float range analysis: what a value can be, and whether NaN, infinity or a signed zero in it is observable.

The results hold for every call that meets the program's preconditions, which docs/internals/guards.md states.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np

from jax2tflite.emitter.ir import dims, ops
from jax2tflite.emitter.ir.dims import Dim
from jax2tflite.emitter.ir.dtypes import F32
from jax2tflite.emitter.ir.facts import ANYTHING, INF, LARGEST, Facts, derived, hull, of_array
from jax2tflite.emitter.ir.program import Program
from jax2tflite.emitter.ir.value import Value, reachable, walk

_Product = ops.Layer | ops.MatrixProduct
_Scaling = ops.Movement | ops.Mul | ops.Div | ops.Neg | ops.Abs | ops.Square | ops.Sqrt | ops.Select
_Unsigned = ops.Abs | ops.Square | ops.Exp | ops.Log | ops.Cos | ops.Logistic | ops.AlongRows | _Product


class Analysis:
    """Call it for the `Facts` of a float value, whether in the program or built on its values. It is lazy."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.originals: dict[Value, Value] = {}
        """Maps each value that a rewrite has made to the program's value that it equals."""

    def __call__(self, x: Value) -> Facts:
        if x.dtype != F32:
            return ANYTHING
        if x.is_constant:
            return _of_constant(x)
        known = self._known
        for node in walk([x], lambda each: each in known or each.dtype != F32 or each.is_constant):
            known[node] = known.get(self.originals.get(node, node)) or self._derived(node, known)
        return known[x]

    def may_be_empty(self, *sizes: Dim) -> bool:
        """Whether a tensor with axes of these sizes can have no elements."""
        return not all(dims.at_most(1, dims.shifted(size, self._program.least_sizes)) for size in sizes)

    def shows_nan(self, x: Value) -> bool:
        """Whether a kernel that lost a NaN in this value of the program could change a result."""
        return x.dtype == F32 and self(x).may_be_nan and (not self._program.is_finite or x in self._observed)

    def shows_infinity(self, x: Value) -> bool:
        """Whether the program could tell infinity in this value from the largest float."""
        return not self._program.is_finite or x in self._tested

    def shows_sign_of_zero(self, x: Value) -> bool:
        return x.dtype == F32 and self(x).may_be_zero and (self._program.is_strict or x in self._signed)

    def is_compared(self, x: Value) -> bool:
        """Whether this value of the program reaches a comparison or an integer, other than through a layer."""
        return x in self._compared

    def shows_small_errors(self, x: Value) -> bool:
        """Whether the program magnifies an error in this value near zero, as a division or a sign does."""
        return x in self._magnified

    def _derived(self, node: Value, known: dict[Value, Facts]) -> Facts:
        def operand(x: Value) -> Facts:
            return _of_constant(x) if x.is_constant and x.dtype == F32 else known.get(x, ANYTHING)

        if isinstance(node, ops.Result):
            return hull(*map(operand, self._sources(node)))
        found = derived(node, operand, self.shows_infinity(node))
        return found._replace(may_be_nan=False) if found.may_be_nan and node in self._fatal else found

    @cached_property
    def _known(self) -> dict[Value, Facts]:
        """Iterates to a fixed point: a loop variable starts as its initial value, and widens to cover its next."""
        known, floats = dict[Value, Facts](), [x for x in self._program.values if x.dtype == F32 and not x.is_constant]

        def now(x: Value) -> Facts:
            return _of_constant(x) if x.is_constant else known[x]

        while True:
            for node in floats:
                if node not in self._loops:
                    known[node] = self._derived(node, known)
                elif node not in known:
                    known[node] = now(self._loops[node][0])
            wider = {x: _widened(known[x], *map(now, ends)) for x, ends in self._loops.items() if x in known}
            if all(known[x] == each for x, each in wider.items()):
                return known
            known |= wider

    @cached_property
    def _loops(self) -> dict[Value, list[Value]]:
        """Maps each loop variable to its initial and next values. Copies of a loop share their variables."""
        found = dict[Value, list[Value]]()
        for loop in (x for x in self._program.values if isinstance(x, ops.While)):
            for x, *ends in zip(loop.variables, *loop.alternatives):
                found.setdefault(x, []).extend(ends)
        return found

    def _sources(self, node: Value) -> Sequence[Value]:
        """The values whose elements flow into `node`, including through loops and branches."""
        match node:
            case ops.Result(ops.Control(alternatives=alternatives), index):
                return [each[index] for each in alternatives]
        return self._loops.get(node, node.inputs)

    def _sources_unless_product(self, node: Value) -> Sequence[Value]:
        return () if isinstance(node, _Product) else self._sources(node)

    def _survivable_sources(self, node: Value) -> Sequence[Value]:
        """The sources through which a NaN could reach `node` and still leave the outputs finite."""
        return () if node in self._fatal else self._sources(node)

    def _upstream(self, starts: Iterable[Value], step: Callable[[Value], Iterable[Value]]) -> set[Value]:
        return {x for x in reachable(starts, lambda x: step(x) if x.dtype == F32 else ()) if x.dtype == F32}

    def _operands(self, is_reader: Callable[[Value], object]) -> Iterable[Value]:
        return (x for node in self._program.values if is_reader(node) for x in node.inputs)

    @cached_property
    def _observed(self) -> set[Value]:
        """The values whose NaN may reach a comparison or an integer. Any other NaN is output or discarded."""
        return self._upstream(self._operands(_makes_discrete), self._survivable_sources)

    @cached_property
    def _compared(self) -> set[Value]:
        return self._upstream(self._operands(_makes_discrete), self._sources_unless_product)

    @cached_property
    def _magnified(self) -> set[Value]:
        sensitive = self._operands(lambda x: isinstance(x, ops.Log | ops.Rsqrt | ops.Pow | ops.Sign))
        signs = self._operands(lambda x: isinstance(x, ops.Comparison) and any(y.scalar == 0 for y in x.inputs))
        starts = [*self._divisors, *sensitive, *signs]
        return self._upstream(starts, lambda x: x.inputs if isinstance(x, _Scaling) else ())

    @property
    def _divisors(self) -> list[Value]:
        return [x.inputs[1] for x in self._program.values if getattr(x, "arithmetic", type(x)) is ops.Div]

    @cached_property
    def _tested(self) -> set[Value]:
        """The values that the program expects may be NaN or infinite.

        A value that is tested for NaN or infinity may overflow, as may its sources back to the last product.
        An input that is tested for NaN may hold anything.
        """
        edges = ops.Input | ops.Cast | ops.Part
        overflowing = self._upstream(self._operands(_is_test), self._sources_unless_product)
        missing = self._upstream(self._operands(_is_nan_test), self._survivable_sources) - self._fatal
        missing_inputs = {x for x in missing if isinstance(x, edges)}
        return {x for x in overflowing if not isinstance(x, _Product | edges)} | missing_inputs

    @cached_property
    def _signed(self) -> set[Value]:
        others = self._operands(lambda x: isinstance(x, ops.Bitcast | ops.Atan2 | ops.Pow | ops.Rsqrt))
        starts = [*self._divisors, *others]
        return self._upstream(starts, lambda x: () if isinstance(x, _Unsigned) else self._sources(x))

    @cached_property
    def _fatal(self) -> set[Value]:
        """The values whose NaN would reach an output. If the outputs are assumed finite, these hold no NaN."""
        outputs = self._program.outputs.values() if self._program.is_finite else ()
        return self._upstream(outputs, lambda x: () if self.may_be_empty(*x.shape) else _read_whole(x))


def _of_constant(x: Value) -> Facts:
    assert isinstance(x, ops.Constant)
    if x.facts is None:
        recipe = x.source
        is_derivable = isinstance(recipe, ops.Movement) or (isinstance(recipe, ops.Mul | ops.Div) and not x.is_small)
        x.facts = derived(recipe, _of_constant, True) if is_derivable else of_array(x.data)  # type: ignore[arg-type]
    return x.facts


def _widened(old: Facts, *new: Facts) -> Facts:
    """Widening with thresholds: a bound that grows jumps to the next of a few fixed stops."""
    low, high, *flags = hull(old, *new)
    stops = (0, 1, 1e9, 1e18, LARGEST, INF)
    low = low if low == old.low else -next(stop for stop in stops if stop >= -low)
    high = high if high == old.high else next(stop for stop in stops if stop >= high)
    return Facts(low, high, *map(bool, flags))


def _makes_discrete(node: Value) -> bool:
    return node.is_discrete and not isinstance(node, ops.Control)


def _is_nan_test(node: Value) -> bool:
    """True for `isnan` and `isfinite`, but not for JAX's `hypot`, which only tests for equality with infinity."""
    return _is_test(node) and (node.inputs[0] is node.inputs[1] or isinstance(node, ops.Less | ops.LessEqual))


def _is_test(node: Value) -> bool:
    if not isinstance(node, ops.Comparison) or node.x.dtype != F32:
        return False
    return node.x is node.y or any(np.abs(x.scalar or 0) >= LARGEST for x in node.inputs)


def _read_whole(node: Value) -> Sequence[Value]:
    """The operands in which any NaN gives a NaN in the result, unless the result is empty."""
    match node:
        case ops.Select() | ops.Pow() | ops.Bitcast():
            return ()
        case ops.UpdateSlice(_, update):
            return [update]
        case ops.Convolution(x, strides=(1, 1), dilations=(1, 1)) | ops.Dense(x) | ops.Pad(x):
            return [x]
        case ops.Reshape(x) | ops.Broadcast(x) | ops.Transpose(x) | ops.Reverse(x):
            return [x]
    reads_all = ops.Elementwise | ops.Reduction | ops.AlongRows | ops.Cumsum | ops.MatrixProduct | ops.Concatenate
    return node.inputs if isinstance(node, reads_all) else ()
