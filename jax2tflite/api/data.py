"""Samples and weights, from arrays and pytrees to the files that a task takes."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file

from jax2tflite.api.sources import File, is_file
from jax2tflite.api.trees import Trees, as_array, flattened
from jax2tflite.files.arrays import write_npz
from jax2tflite.schemas.problem import InvalidSamples
from jax2tflite.schemas.signature import INITIAL_STATE

_USER_DEFINED = 2  # NumPy's `isbuiltin` for a type that a package has added


def sample_files(samples: Any, functions: Sequence[Trees | None]) -> Iterator[File]:
    """A list or an iterator holds several samples. Anything else is one."""
    if samples is None:
        return
    for sample in samples if isinstance(samples, list | Iterator) else [samples]:
        yield sample if is_file(sample) else _npz(_by_name(sample, functions))


def _by_name(sample: Any, functions: Sequence[Trees | None]) -> Mapping[str, Any]:
    if len(functions) == 1 and (only := functions[0]) and only.statics:
        sample = _without_statics(sample, only)
    is_named = isinstance(sample, Mapping) and jax.tree_util.all_leaves(sample.values())
    if any(trees.takes(*each) if trees else not is_named for each in _interpretations(sample) for trees in functions):
        return {f"arr_{i}": x for i, x in enumerate(flattened(sample))}
    if is_named:
        return {name: as_array(x) for name, x in sample.items()}
    raise InvalidSamples(
        f"A sample is a {jax.tree.structure(sample)}, and the function takes {' or '.join(map(str, functions))}. "
        "Give a tuple of its arguments, or a dict of arrays by the inputs' names, and put several samples in a list."
    )


def _without_statics(sample: Any, trees: Trees) -> Any:
    if isinstance(sample, tuple):
        return tuple(trees.without_statics(sample, {})[0])
    return trees.without_statics((), sample)[1] if isinstance(sample, Mapping) else sample


def _interpretations(sample: Any) -> Iterable[tuple[Sequence[Any], Mapping[str, Any]]]:
    """As all the positional arguments, as the only one, or as all the keyword arguments."""
    yield from [(sample, {})] if isinstance(sample, tuple) else []
    yield [sample], {}
    yield from [((), sample)] if isinstance(sample, Mapping) else []


def _npz(arrays: Mapping[str, Any]) -> bytes:
    """An .npz cannot name bfloat16 or the other ml_dtypes, and float32 holds all their values."""
    plain = {name: x.astype(np.float32) if x.dtype.isbuiltin == _USER_DEFINED else x for name, x in arrays.items()}
    write_npz(plain, file := io.BytesIO())
    return file.getvalue()


def read_sample(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    with np.load(path) as arrays:
        return dict(arrays)


def initial_state(examples: Sequence[Any]) -> dict[str, Any] | None:
    """A checkpoint of the examples that are not zero. The converter takes from it those that are state."""
    given = {i: x for i, x in enumerate(examples) if not isinstance(x, jax.ShapeDtypeStruct)}
    arrays = {f"arr_{i}": array for i, x in given.items() if (array := as_array(x)).any()}
    return {INITIAL_STATE: arrays} if arrays else None


def write_weights(weights: Any, path: Path) -> Path:
    leaves = jax.tree.leaves_with_path(weights)
    save_file({jax.tree_util.keystr(keys, simple=True, separator="/"): as_array(x) for keys, x in leaves}, path)
    return path
