"""A function takes and gives pytrees of JAX's types. Its model has their flattened leaves, in TFLite's types."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jax2tflite.api.statics import Statics, by_place, split

OWN_WEIGHTS = "jax2tflite_weights"
"""The keyword argument through which a module is given its own weights. Callers never see it."""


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
        keyword = {name: tree for name, tree in zip(_keys(kwargs), kwargs.children()) if name != OWN_WEIGHTS}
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

    def results(self, outputs: Sequence[NDArray[Any]]) -> Any:
        return self.result.unflatten(map(_as_result, outputs, self.result_types))

    def __str__(self) -> str:
        return ", ".join([*map(str, self.positional), *(f"{name}={tree}" for name, tree in self.keyword.items())])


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
