"""Exports a function, or a module: any callable pytree that holds arrays, as those of Flax NNX do."""

import contextlib
import inspect
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jax2tflite.api import statefulness
from jax2tflite.api.lifting import OwnState
from jax2tflite.api.snapshot import Change, Snapshot, is_array
from jax2tflite.api.statefulness import Function
from jax2tflite.api.statics import Statics, bound
from jax2tflite.api.trees import OWN_STATE, OWN_WEIGHTS
from jax2tflite.schemas.problem import InvalidWeights

_WEIGHT_TYPES = ("float16", "bfloat16", "float32", "float64")


class Traced(NamedTuple):
    exported: jax.export.Exported
    weights: Mapping[str, Any] | None
    """Those that it takes in place of the module's own."""
    state: OwnState


def export(
    function: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    statics: Statics,
    *,
    weights_apart: bool,
    donated: Collection[int | str] = (),
    may_train: bool = False,
) -> Traced:
    """Arrays that the function changes become the export's arguments and results. The function is left as it was."""
    module, state = _Module(function), OwnState()
    make = partial(module.copy, {})
    while True:  # With its state as an argument, a call may be seen to change more, as in a delay line.
        kept = {id(x) for x in state.initial.values()}
        weights = {name: x for name, x in module.weights.items() if weights_apart and id(x) not in kept}
        keywords = {**kwargs, OWN_STATE: dict(state.initial)} if state.slots else kwargs
        exported, changes = _traced(module, state, args, keywords, statics, weights, donated)
        if not changes or statefulness.is_stateless(make, state.call, args, keywords, statics):
            return Traced(exported, {OWN_WEIGHTS: weights} if weights else None, state)
        original = Snapshot(make())
        if not may_train:
            statefulness.check_not_training(original, changes)
        known, state = state, state.extended(changes, original)
        if state.slots == known.slots:
            raise statefulness.refusal_of(changes)


def _traced(
    module: "_Module",
    state: OwnState,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    statics: Statics,
    weights: Mapping[str, Any],
    donated: Collection[int | str],
) -> tuple[jax.export.Exported, list[Change]]:
    """The export, and what a call changes besides `state`."""
    snapshots = list[Snapshot]()
    with contextlib.ExitStack() as restoring:

        def call(*args: Any, **kwargs: Any) -> Any:
            copy = module.copy(kwargs.pop(OWN_WEIGHTS) if weights else {})
            snapshots.append(restoring.enter_context(Snapshot(copy)))
            return state.call(copy, snapshots[-1], args, kwargs)

        if module.has_arrays or state.slots:
            function = bound(module.named_like(call), statics)
        else:
            snapshots.append(restoring.enter_context(Snapshot(module.function)))
            # JAX hashes the function, which a bound Linen module refuses and a partial does not.
            function = bound(module.function, statics) if statics else partial(module.function)
        places = [place for place in range(len(args) + len(statics)) if place not in statics]
        jitted = jax.jit(
            function,
            donate_argnums=[places.index(x) for x in donated if isinstance(x, int)],
            donate_argnames=[x for x in donated if isinstance(x, str)],
        )
        exported = _export(jitted, args, {**kwargs, OWN_WEIGHTS: weights} if weights else kwargs)
        statefulness.check_not_overwritten(snapshots[0])
        return exported, snapshots[0].changes()


@contextlib.contextmanager
def naming_weights(source: Any) -> Iterator[None]:
    """Put the caller's names for closed-over arrays into an InvalidWeights message. The artifact lacks them."""
    try:
        yield
    except InvalidWeights as refusal:
        message, names = re.sub(rf"{OWN_WEIGHTS}/\d+/", "", str(refusal)), defaultdict[str, list[str]](list)
        for name, x in Snapshot(source).arrays() if callable(source) else ():
            if (constant := f"the constant {x.dtype}{list(x.shape)}") in message and not np.isfinite(x).all():
                names[constant].append(name)
        for constant, own in names.items():
            message = message.replace(constant, " or ".join(dict.fromkeys(own)))
        raise InvalidWeights(message) from None


def _export(jitted: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> jax.export.Exported:
    with statefulness.fresh_trace():
        statefulness.check_no_refs(jitted.trace(*args, **kwargs).jaxpr.jaxpr)  # the export reuses this trace
        return jax.export.export(jitted, platforms=["cpu"])(*args, **kwargs)


class _Module:
    """A callable or a method of one, as a pytree. A leaf is named by its position, which is unique, and its path."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self._owner = function.__self__ if inspect.ismethod(function) else function
        leaves = jax.tree.leaves_with_path(self._owner)
        spelled = partial(jax.tree_util.keystr, simple=True, separator="/")
        self._leaves = [(f"{i}/{spelled(path)}", x) for i, (path, x) in enumerate(leaves)]
        self.has_arrays = any(is_array(x) for _, x in self._leaves)
        self.weights = {name: x for name, x in self._leaves if is_array(x) and x.dtype.name in _WEIGHT_TYPES}

    def copy(self, weights: Mapping[str, Any]) -> Function:
        """With these weights in place of its own. Flax lets a trace change only the modules that were made in it."""
        if not self.has_arrays:
            return self.function
        copy: Function = _rebuilt(self._owner, (weights.get(name, x) for name, x in self._leaves), {})
        return getattr(copy, self.function.__name__) if inspect.ismethod(self.function) else copy

    def named_like(self, call: Function) -> Function:
        """JAX names the artifact after the function, and the inputs after its parameters."""
        signature = inspect.signature(self.function)
        own = (inspect.Parameter(x, inspect.Parameter.KEYWORD_ONLY, default=None) for x in (OWN_WEIGHTS, OWN_STATE))
        parameters = sorted([*signature.parameters.values(), *own], key=lambda each: each.kind)
        call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        call.__name__ = getattr(self._owner, "__name__", type(self._owner).__name__)
        return call


def _rebuilt(node: Any, leaves: Iterator[Any], copies: dict[int, tuple[Any, Any]]) -> Any:
    """Like `jax.tree.unflatten`, but a part that is shared, as an RNG stream often is, stays one object."""
    if jax.tree_util.all_leaves([node]):
        return next(leaves)
    is_root = iter([True])
    children, tree = jax.tree.flatten(node, is_leaf=lambda _: not next(is_root, False))
    copy = jax.tree.unflatten(tree, [_rebuilt(x, leaves, copies) for x in children])
    return copies.setdefault(id(node), (node, copy))[1]  # The node is held so that its id is not used again.
