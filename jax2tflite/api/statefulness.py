"""Refuses a callable that keeps state which its model would not, and so would repeat the first call for ever.

Not every change is state: a call may fill a cache, log a value, or count keys that no result depends on. So a callable
that changes anything is traced for two calls in a row, and is stateless if both compute the same.
"""

import contextlib
import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from jax2tflite.api.snapshot import Change, Snapshot, is_array
from jax2tflite.api.statics import Statics, merged
from jax2tflite.api.trees import as_array
from jax2tflite.schemas.problem import InvalidArtifact, listed

Function = Callable[..., Any]
Caller = Callable[[Function, Snapshot, Sequence[Any], Mapping[str, Any]], Any]

_REMEDY = (
    "Keep it in JAX arrays of fixed shapes, in the object that you convert (in an `nnx.Variable`, for Flax NNX), or "
    "convert a function that takes the state as an argument and returns the new state."
)
_FLAX_MUTATIONS = ("TraceContextError", "JaxTransformError")
_TRACE = jax.make_user_context()


@contextlib.contextmanager
def fresh_trace() -> Iterator[None]:
    """Inside it, a `jit` or a `scan` runs its Python function again, and does not reuse an earlier trace."""
    try:
        with _TRACE(object()):
            yield
    except Exception as error:
        if type(error).__name__ in _FLAX_MUTATIONS and "mutate" in str(error):
            raise _refusal(["a Flax variable"]) from error
        raise


def check_no_refs(jaxpr: Any) -> None:
    """`jax.export` takes only those that the function makes itself."""
    if refs := [x.aval for x in (*jaxpr.constvars, *jaxpr.invars) if isinstance(x.aval, jax.ref.AbstractRef)]:
        raise InvalidArtifact(
            f"The function uses a `jax.Ref` that was made outside it, a {refs[0]}, which JAX cannot export. "
            "Pass `ref[...]` as an argument, make a Ref of it inside with `jax.new_ref`, and return any new value."
        )


def is_stateless(
    make: Callable[[], Function], call: Caller, args: Sequence[Any], kwargs: Mapping[str, Any], statics: Statics
) -> bool:
    """`make` gives the callable inside a trace, and `call` calls it."""

    def twice(*calls: tuple[Sequence[Any], Mapping[str, Any]]) -> list[Any]:
        function, results = make(), []
        with Snapshot(function) as before:
            for positional, keyword in calls:
                with fresh_trace():
                    result = jax.tree.leaves(call(function, before, *merged(positional, keyword, statics)))
                # Running statistics are state even if no result reads them.
                results.append([result, [x.new for x in before.changes() if _is_float(x.old) and _is_float(x.new)]])
        return results

    try:
        jaxpr, shapes = jax.make_jaxpr(twice, return_shape=True)((args, kwargs), (args, kwargs))
        return _calls_agree(jaxpr, len(jax.tree.leaves(shapes[0])))
    except Exception:  # the second call met a tracer that the first had left behind
        return False


def refusal_of(changes: Sequence[Change]) -> InvalidArtifact:
    """Names the changes that are most likely the state."""
    numbers = [x for x in changes if is_array(x.old) or isinstance(x.old, int | float)]
    return _refusal([x.name for x in [x for x in numbers if is_array(x.old)] or numbers or changes])


def check_not_training(before: Snapshot, changes: Sequence[Change]) -> None:
    """Dropout and running statistics are state too, but more often a call of `eval()` was forgotten."""
    modules = tuple(f"{path}/".lstrip("/") for path in before.in_training_mode())
    if names := [x.name for x in changes if is_array(x.old) and x.name.startswith(modules)]:
        raise InvalidArtifact(
            f"A call changes {listed(names, most=5)}, since the module is in training mode. Call `module.eval()` "
            'first, or pass `state="internal"` for a model that goes on as it does in training.'
        )


def _calls_agree(jaxpr: Any, count: int) -> bool:
    """Each call has half of the inputs. The first call has `count` of the outputs, and the second the rest."""
    numbering = _Numbering()
    inputs = [numbering.of(("input", i)) for i in range(len(jaxpr.in_avals) // 2)]
    others = [numbering.of("an input of the other call")] * len(inputs)
    is_first = [i < count for i in range(len(jaxpr.out_avals))]
    first = numbering.of_outputs(jaxpr, is_first, inputs + others)
    return first == numbering.of_outputs(jaxpr, [not each for each in is_first], others + inputs)


def check_not_overwritten(before: Snapshot) -> None:
    """A trace holds NumPy arrays by reference, so comparing two calls would not show this."""
    if names := before.overwritten():
        raise _refusal(names)


def _refusal(names: Sequence[str]) -> InvalidArtifact:
    return InvalidArtifact(
        f"A call changes {listed(list(dict.fromkeys(names)), most=5)}, which a model cannot keep: "
        f"it would repeat the first call for ever. {_REMEDY}"
    )


def _is_float(x: Any) -> bool:
    return is_array(x) and bool(jnp.issubdtype(x.dtype, jnp.inexact))


class _Numbering:
    """Value numbering: two values get one number if the same ops compute them from the same inputs and constants."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of_outputs(self, closed: Any, wanted: Sequence[bool], inputs: Sequence[int]) -> list[int]:
        """Without dead code, so that a loop does not depend on a counter that it only carries."""
        jaxpr, _ = dce_jaxpr(closed.jaxpr, wanted, instantiate=True)
        return self._of_jaxpr(jaxpr, closed.consts, inputs)

    def _of_jaxpr(self, jaxpr: Any, constants: Sequence[Any], inputs: Sequence[int]) -> list[int]:
        known = dict(zip(jaxpr.constvars, map(self._of_constant, constants))) | dict(zip(jaxpr.invars, inputs))

        def read(atoms: Sequence[Any]) -> list[int]:
            return [self._of_constant(x.val) if isinstance(x, Literal) else known[x] for x in atoms]

        for equation in jaxpr.eqns:
            if equation.primitive.name == "jit":  # Inlined, since `nnx.jit` returns every weight that it was given.
                inner = equation.params["jaxpr"]
                known |= zip(equation.outvars, self._of_jaxpr(inner.jaxpr, inner.consts, read(equation.invars)))
                continue
            parameters = [(name, self._of_parameter(x)) for name, x in equation.params.items()]
            op = self.of((equation.primitive, *parameters, *read(equation.invars)))
            known |= {x: self.of((op, i)) for i, x in enumerate(equation.outvars)}
        return read(jaxpr.outvars)

    def _of_parameter(self, x: Any) -> Hashable:
        """A function, such as a custom derivative, is made anew by each call, and does not run in the model."""
        if isinstance(x, tuple):
            return tuple(map(self._of_parameter, x))
        for jaxpr in jaxprs_in_params({"": x}):
            inputs = [self.of(("parameter", i)) for i in range(len(jaxpr.invars))]
            return tuple(self._of_jaxpr(jaxpr, getattr(x, "consts", ()), inputs))
        return None if callable(x) or hasattr(x, "call_wrapped") else repr(x)

    def _of_constant(self, x: Any) -> int:
        array = as_array(x)
        return self.of((array.dtype, array.shape, hashlib.sha1(array.ravel().view(np.uint8)).digest()))
