"""A function takes and gives pytrees of JAX's types. Its model has their flattened leaves, in TFLite's types."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jax2tflite.api.statics import Statics, by_place, split

OWN_WEIGHTS = "jax2tflite_weights"
"""The keyword argument through which a module is given its own weights. Callers never see it."""
OWN_STATE = "state_of"
"""Likewise for the arrays that a callable changes. It starts the names of the model's variables."""
_KEPT = object()


@dataclasses.dataclass(frozen=True)
class Named:
    """Gives results the names that JAX records for them. It stands for `tree`, with the `parts` for its leaves."""

    names: Sequence[str]
    parts: Sequence[Any]
    tree: Any


jax.tree_util.register_pytree_with_keys(
    Named,
    lambda x: ([(name and f".{name}", part) for name, part in zip(x.names, x.parts)], (tuple(x.names), x.tree)),
    lambda fixed, parts: Named(fixed[0], list(parts), fixed[1]),
)


def _unnamed(result: Any) -> Any:
    return result.tree.unflatten(map(_unnamed, result.parts)) if isinstance(result, Named) else result


@dataclasses.dataclass(frozen=True)
class Trees:
    """The structure of a function's arguments and results."""

    positional: Sequence[Any]
    keyword: Mapping[str, Any]
    result: Any
    result_types: Sequence[Any]
    statics: Statics

    @classmethod
    def of(cls, exported: jax.export.Exported, statics: Statics) -> Trees:
        in_tree: Any = exported.in_tree
        args, kwargs = in_tree.children()
        own = (OWN_WEIGHTS, OWN_STATE)
        keyword = {name: tree for name, tree in zip(_keys(kwargs), kwargs.children()) if name not in own}
        types = [aval.dtype for aval in exported.out_avals]
        return cls(args.children(), keyword, exported.out_tree, types, statics)

    def without_statics(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """A call may repeat the static arguments or leave them out, but the model cannot follow another value."""
        count = len(self.positional) + sum(isinstance(place, int) for place in self.statics)
        given = by_place(args if len(args) == count else (), kwargs)
        repeated = {place: x for place, x in given if place in self.statics}
        for place, x in repeated.items():
            if np.any(x != self.statics[place]):
                raise ValueError(
                    f"The argument {place} is static, and the model was made for {self.statics[place]!r}, not {x!r}. "
                    "Convert the function again for that value."
                )
        return split(args, kwargs, repeated)

    def takes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether these are some of the arguments, in their order. Those that weights were bound to are left out."""
        remaining = iter(self.positional)
        in_order = all(jax.tree.structure(x) in remaining for x in args)
        known = kwargs.keys() <= self.keyword.keys()
        return in_order and known and all(self.keyword[name] == jax.tree.structure(x) for name, x in kwargs.items())

    def results(self, outputs: Sequence[NDArray[Any]], kept: Collection[int] = ()) -> Any:
        """Without the results at the positions `kept`, which went to the model's variables."""
        arrays = iter(outputs)
        leaves = [_KEPT if i in kept else _as_result(next(arrays), x) for i, x in enumerate(self.result_types)]
        return _without_kept(_unnamed(self.result.unflatten(leaves)))

    def __str__(self) -> str:
        return ", ".join([*map(str, self.positional), *(f"{name}={tree}" for name, tree in self.keyword.items())])


def _without_kept(tree: Any) -> Any:
    """A tuple, a list or a dict loses those items, and `(y, state)` becomes `y`. In a class, they become None."""

    def count(x: Any) -> tuple[int, int]:
        leaves = jax.tree.leaves(x)
        return sum(leaf is _KEPT for leaf in leaves), len(leaves)

    def stays(x: Any) -> bool:
        kept, every = count(x)
        return not kept or kept < every

    if not count(tree)[0]:
        return tree
    if type(tree) is dict:
        return {key: _without_kept(x) for key, x in tree.items() if stays(x)}
    if type(tree) in (tuple, list):
        items = [_without_kept(x) for x in tree if stays(x)]
        return items[0] if len(items) == 1 < len(tree) else type(tree)(items)
    return jax.tree.map(lambda x: None if x is _KEPT else x, tree)


def plain(tree: Any) -> Any:
    """With a tuple in place of each class, which JAX would not serialize unless it was registered for that."""
    return jax.tree.structure(_skeleton(tree))


def _skeleton(tree: Any) -> Any:
    if tree.node_data() is None:
        return 0
    children = tuple(map(_skeleton, tree.children()))
    is_named = tree.node_data()[0] is dict and all(isinstance(key, str) for key in _keys(tree))
    return dict(zip(_keys(tree), children)) if is_named else children


def _keys(tree: Any) -> list[Any]:
    return tree.node_data()[1]


def flattened(tree: Any) -> list[NDArray[Any]]:
    return [as_array(leaf) for leaf in jax.tree.leaves(tree)]


def as_array(leaf: Any) -> NDArray[Any]:
    """A PRNG key becomes its key data."""
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf, order="C")


def _as_result(array: NDArray[Any], dtype: Any) -> Any:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(jnp.zeros((), dtype)))
    return np.zeros(array.shape, dtype) if dtype == jax.dtypes.float0 else array.astype(dtype, copy=False)
