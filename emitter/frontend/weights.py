"""Binds a checkpoint to the arguments that it is for."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from jax2tflite.emitter.frontend.artifact import Leaf
from jax2tflite.emitter.ir import Array, Shape, dtypes
from jax2tflite.schemas import InvalidWeights, listed
from jax2tflite.schemas.signature import INITIAL_STATE


def bind(
    checkpoint: Mapping[str, Array], arguments: Sequence[Leaf], shapes: Sequence[Shape], kept: Sequence[int]
) -> dict[int, Array | None]:
    """By position, the array for each leaf of every argument that a key names. A leaf that is unused needs none."""
    keys: dict[str, list[str]] = {}
    for key in checkpoint:
        keys.setdefault(_normal(key), []).append(key)
    candidates = {i: named for i, leaf in enumerate(arguments) if (named := _keys_for(leaf, keys))}
    found = {i: named[0] for i, named in candidates.items()}
    bound_arguments = {arguments[i].path.argument for i in found}
    positions = [i for i, leaf in enumerate(arguments) if leaf.path.argument in bound_arguments]

    faults = [f"{key_of(arguments[i])} is missing" for i in positions if i not in found and i in kept]
    owners: dict[str, int] = {}
    taken = set(found.values())
    for i, key in found.items():
        array, leaf = checkpoint[key], arguments[i]
        if owners.setdefault(key, i) != i:
            faults.append(f"{key} could be {key_of(arguments[owners[key]])} or {key_of(leaf)}: use one of those")
        elif rivals := [x for x in candidates[i] if x not in taken and not np.array_equal(checkpoint[x], array)]:
            faults.append(f"{key} and {rivals[0]} differ, and both name {key_of(leaf)}: keep one of them")
        elif array.shape != shapes[i]:
            faults.append(f"{key} has the shape {list(array.shape)}, and the artifact wants {list(shapes[i])}")
        elif not fits(array, leaf.dtype):
            faults.append(f"{key} is {array.dtype}, and the artifact wants {leaf.dtype}")
    if faults:
        spare = [key for key in checkpoint if key not in owners]
        unmatched = f" These keys match nothing: {listed(spare)}." if spare else ""
        raise InvalidWeights(f"The weights do not fit the artifact: {listed(faults, '; ')}.{unmatched}")
    return {i: checkpoint[found[i]] if i in found else None for i in positions}


def split_initial_state(arrays: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
    """A checkpoint's weights, and the initial values that it has for the model's variables, by their own keys."""
    prefix = f"{INITIAL_STATE}/"
    initial = {key: _normal(key).removeprefix(prefix) for key in arrays if _normal(key).startswith(prefix)}
    return {key: x for key, x in arrays.items() if key not in initial}, {
        own: arrays[key] for key, own in initial.items()
    }


def nothing_matches(checkpoint: Mapping[str, Array], arguments: Sequence[Leaf]) -> InvalidWeights:
    return InvalidWeights(
        f"No key of the weights names an argument. The keys are: {listed(list(checkpoint))}. "
        f"The arguments are: {listed([key_of(leaf) for leaf in arguments])}."
    )


def _normal(key: str) -> str:
    """NNX keeps each array in a variable's `value`, which checkpoints may or may not include in a key."""
    return re.sub(r"/value$", "", key.replace(".", "/").strip("/"))


def _keys_for(leaf: Leaf, keys: Mapping[str, list[str]]) -> list[str]:
    """The keys that name this leaf. Those that start with the argument's name come first."""
    forms = (_normal("/".join(steps)) for steps in (leaf.path.root + leaf.path.keys, leaf.path.keys) if steps)
    return [key for each in forms for key in keys.get(each, ())]


def key_of(leaf: Leaf) -> str:
    return "/".join(leaf.path.root + leaf.path.keys) or leaf.name


def fits(array: Array, dtype: dtypes.DType) -> bool:
    if array.dtype == dtype or (dtypes.is_float(array.dtype) and dtypes.is_float(dtype)):
        return True
    return dtypes.is_integer(array.dtype) and dtypes.is_integer(dtype) and np.array_equal(array, array.astype(dtype))
