"""Samples, which are the inputs of one signature, and the reading of the user's sample files."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from jax2tflite.emitter.frontend.constraints import Constraints
from jax2tflite.emitter.frontend.entry import Entry, Port
from jax2tflite.emitter.ir import Array, dims, dtypes
from jax2tflite.files.arrays import read_sample_file, write_npz
from jax2tflite.schemas import InvalidSamples, LimitExceeded, Limits, Origin, listed
from jax2tflite.schemas.problem import concerning
from jax2tflite.schemas.signature import RENAMED_INPUTS

EXPECTED, LABELS = "expected_", "labels"

_MOST_STACKED = 1000


@dataclasses.dataclass(frozen=True)
class Sample:
    name: str
    origin: Origin
    inputs: Mapping[str, Array]
    """By name, in the model's types."""
    sizes: Mapping[str, int]
    """The sizes of the symbolic dimensions."""
    expected: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    """The outputs that the user gave, which replace the reference's."""
    scale: float = 1
    """The magnitude of a probe's floats, relative to an ordinary sample's."""
    labels: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    """By output, the right classes. A negative one stands for no label."""


class Interface(Protocol):
    """What samples are fitted to: an artifact's `Entry`, or a signature of a finished model."""

    @property
    def name(self) -> str: ...

    @property
    def inputs(self) -> list[Port]: ...

    @property
    def outputs(self) -> list[Port]: ...

    @property
    def constraints(self) -> Constraints: ...

    def sizes_of(self, inputs: Sequence[Array]) -> dict[str, int]: ...


class _Mismatch(Exception):
    """The arrays are not inputs of a signature."""


def read_samples(
    paths: Sequence[Path], entries: Sequence[Interface], limits: Limits, *, with_expected: bool = True
) -> dict[str, list[Sample]]:
    """By signature. A file serves every signature that it fits, and must fit one."""
    samples: dict[str, list[Sample]] = {entry.name: [] for entry in entries}
    room = limits.samples_bytes
    for number, path in enumerate(paths, 1):
        name = f"sample {number}"
        with concerning(path, name.capitalize()):
            arrays = read_sample_file(path, name, room, limits)
            room -= sum(array.nbytes for array in arrays.values())
            if not with_expected:
                inputs = {port.name for entry in entries for port in entry.inputs}
                arrays = {
                    key: x for key, x in arrays.items() if key in inputs or not key.startswith((EXPECTED, LABELS))
                }
            mismatches = []
            for entry in entries:
                try:
                    samples[entry.name] += _samples(name, arrays, entry)
                except _Mismatch as mismatch:
                    mismatches.append(f"For {entry.name}: {mismatch}" if len(entries) > 1 else str(mismatch))
            if len(mismatches) == len(entries):
                raise InvalidSamples(f"{name.capitalize()} does not fit the artifact. {' '.join(mismatches)}")
    return samples


def _samples(name: str, arrays: Mapping[str, Array], entry: Interface) -> list[Sample]:
    """The state that a model keeps in variables may be left out, and is then at its initial value."""
    kept = {port.name: port.variable.initial for port in entry.inputs if port.variable}
    has_state = f"arr_{len(entry.inputs) - 1}" in arrays or not kept.keys().isdisjoint(arrays)
    if has_state or not kept or not isinstance(entry, Entry):
        return [_fitted(*each, entry) for each in _unstacked(name, arrays, entry)]
    samples = [_fitted(*each, entry.external) for each in _unstacked(name, arrays, entry.external)]
    if any(x.expected for x in samples):
        raise _Mismatch(f"Its `{EXPECTED}` outputs depend on the state, so it needs that too: {listed(list(kept))}.")
    kept = {key: np.array(x) for key, x in kept.items()}
    return [
        dataclasses.replace(x, inputs={y.name: {**x.inputs, **kept}[y.name] for y in entry.inputs}) for x in samples
    ]


def write_sample(sample: Sample, path: Path) -> None:
    write_npz({**sample.inputs, **{EXPECTED + name: array for name, array in sample.expected.items()}}, path)


def shape_at(port: Port, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(int(dims.evaluate(size, sizes)) for size in port.shape)


def start_of(port: Port, like: Array) -> Array:
    """What a state starts as: its variable's initial value, or else zeros."""
    return np.array(port.variable.initial) if port.variable else np.zeros_like(like)


def is_zero(port: Port, samples: Sequence[Mapping[str, Array]]) -> bool:
    """Whether a float input has elements, and in every sample they are zero, or its variable's initial value."""
    arrays = [inputs[port.name] for inputs in samples if port.dtype.kind == "f"]
    return any(x.size for x in arrays) and all((x == start_of(port, x)).all() for x in arrays)


def as_port(array: Array, port: Port) -> Array:
    """Rounds to the artifact's type, so that the model and JAX get equal numbers, then casts to the model's."""
    with np.errstate(all="ignore"):
        return np.asarray(np.asarray(array).astype(port.leaf.dtype, copy=False), port.dtype, order="C")


def _keys(arrays: Mapping[str, Array], entry: Interface) -> dict[str, str]:
    """For each input, the key of its array: its name, the name of its argument in JAX, or else its position."""
    named = {RENAMED_INPUTS.get(key, key): key for key in arrays} | {key: key for key in arrays}
    positions = {port.name: f"arr_{i}" for i, port in enumerate(entry.inputs)}
    if arrays.keys() >= set(positions.values()) and positions.keys() != set(positions.values()):
        return positions  # even if an input is itself named like a position
    return {name: named.get(name, position) for name, position in positions.items()}


def _unstacked(name: str, arrays: Mapping[str, Array], entry: Interface) -> list[tuple[str, Mapping[str, Array]]]:
    """A file holds many samples, as a set for calibration does, if all its arrays have one more axis, in front."""
    keys = list(_keys(arrays, entry).values())
    arrays = _in_batches(arrays, keys, entry)
    inputs = [arrays.get(key) for key in keys]
    is_stack = all(x is not None and x.ndim == len(port.shape) + 1 for x, port in zip(inputs, entry.inputs))
    counts = {x.shape[0] if x.ndim else 0 for x in arrays.values()}
    if not inputs or not is_stack or len(counts) != 1 or (count := counts.pop()) < 2:
        return [(name, arrays)]
    if count > _MOST_STACKED:
        raise LimitExceeded(f"{name.capitalize()} holds {count} samples, and the limit is {_MOST_STACKED}. Send fewer.")
    return [(f"{name}.{i + 1}", {key: x[i, ...] for key, x in arrays.items()}) for i in range(count)]


def _in_batches(arrays: Mapping[str, Array], keys: Sequence[str], entry: Interface) -> Mapping[str, Array]:
    """Where a batch has a fixed size, a multiple of that many rows is a stack of such batches.

    An array that already has its input's shape, such as a temperature or an initial state, goes with every batch.
    """
    given = {key: port for port, key in zip(entry.inputs, keys)}
    given |= {key: port for port in entry.outputs if (key := EXPECTED + port.name) in arrays}
    labels = [key for key in arrays if key.startswith(LABELS) and key not in given]
    if {*given, *labels} != arrays.keys() or any(arrays[key].ndim != len(port.shape) for key, port in given.items()):
        return arrays
    batches = {key: len(arrays[key]) / x.shape[0] if _has_fixed_batch(x) else 1 for key, x in given.items()}
    count = int(max((batches[key] for key in keys), default=1))
    is_unsplit = any(port.shape and dims.is_symbolic(port.shape[0]) for port in entry.inputs)
    if count < 2 or is_unsplit or not set(batches.values()) <= {1, count}:
        return arrays
    batches |= {key: count if arrays[key].ndim and not len(arrays[key]) % count else 1 for key in labels}
    return {
        key: x.reshape(count, len(x) // count, *x.shape[1:])
        if batches[key] > 1
        else np.broadcast_to(x, (count, *x.shape))
        for key, x in arrays.items()
    }


def _has_fixed_batch(port: Port) -> bool:
    """The only axis of a vector is more likely its features, unless it has one element or `dims` pinned it."""
    if not port.shape or dims.is_symbolic(size := port.shape[0]) or size < 1:
        return False
    return len(port.shape) > 1 or size == 1 or not port.leaf.shape[0].isdigit()


def _fitted(name: str, arrays: Mapping[str, Array], entry: Interface) -> Sample:
    keys = _keys(arrays, entry)
    others = arrays.keys() - keys.values()  # an input's own name may start with `expected_`
    expected_keys = {port.name: EXPECTED + port.name for port in entry.outputs if EXPECTED + port.name in others}
    missing = [port for port, key in keys.items() if key not in arrays]
    labelled = _labelled(others, entry)
    spare = [key for key in arrays if key not in (*keys.values(), *expected_keys.values(), *labelled.values())]
    if missing or spare:
        raise _Mismatch(_wrong_keys(missing, spare, entry))
    given = [(port, arrays[keys[port.name]]) for port in entry.inputs]
    wanted = [(port, arrays[expected_keys[port.name]]) for port in entry.outputs if port.name in expected_keys]
    sizes = _sizes(given, entry)
    for port, array in given + wanted:
        if array.shape != shape_at(port, sizes):
            raise _Mismatch(_wrong_shape(port, array, sizes))
    if violated := entry.constraints.violated(sizes):
        raise _Mismatch(f"Its sizes, {format_sizes(sizes)}, break a constraint. {violated[0]}")
    inputs, expected = ({port.name: _converted(array, port) for port, array in side} for side in (given, wanted))
    labels = {port.name: _labels(key, arrays[key], port, sizes) for port, key in labelled.items()}
    return Sample(name, "user", inputs, sizes, expected, labels=labels)


def _labelled(keys: Collection[str], entry: Interface) -> dict[Port, str]:
    """The outputs that have labels, with their arrays' keys. The plain key is for the logits or the only output."""
    found = {port: key for port in entry.outputs if (key := f"{LABELS}_{port.name}") in keys}
    if LABELS in keys:
        results = [port for port in entry.outputs if port.role != "state"] or entry.outputs
        results = [port for port in results if port.role == "logits"] or results
        if len(results) != 1:
            names = listed([f"{LABELS}_{port.name}" for port in results])
            raise _Mismatch(f"`{LABELS}` could be for several outputs. Name it after its output: {names}.")
        found[results[0]] = LABELS
    return found


def _labels(key: str, array: Array, port: Port, sizes: Mapping[str, int]) -> Array:
    """A class for each row of scores, or for each element of an integer output. Axes of size 1 may be left out."""
    shape, classes = shape_at(port, sizes), math.inf
    if port.dtype.kind not in "biu":
        if port.dtype.kind != "f" or not shape or shape[-1] < 2:
            raise _Mismatch(
                f"{key} needs an output of integers, or of two or more scores in a row. {port.name} is neither."
            )
        shape, classes = shape[:-1], shape[-1]
    if array.squeeze().shape != tuple(size for size in shape if size != 1):
        raise _Mismatch(
            f"{key} has the shape {list(array.shape)}, and {port.name} needs {list(shape)}: one class each."
        )
    if array.dtype.kind not in "biuf" or (array % 1).any() or (array >= classes).any():
        raise _Mismatch(f"{key} must hold the numbers of classes of {port.name}, from 0, or -1 where there is none.")
    return array.reshape(shape).astype(np.int64)


def _wrong_keys(missing: Sequence[str], spare: Sequence[str], entry: Interface) -> str:
    problems = [f"It lacks {listed(missing)}."] if missing else []
    problems += [f"There is no input or output for {listed(spare)}."] if spare else []
    inputs, outputs = (listed([port.name for port in side]) for side in (entry.inputs, entry.outputs))
    return (
        f"{' '.join(problems)} Give each input by name ({inputs}) or by position (arr_0, ...), "
        f"and any output ({outputs}) as {EXPECTED}NAME, or its right classes as {LABELS}_NAME."
    )


def _wrong_shape(port: Port, array: Array, sizes: Mapping[str, int]) -> str:
    wanted = f"[{', '.join(map(str, port.shape))}]"
    known = f" with {format_sizes(sizes)}" if sizes and not dims.is_static(port.shape) else ""
    return f"{port.name} has the shape {list(array.shape)}, and the artifact wants {wanted}{known}."


def _sizes(given: Sequence[tuple[Port, Array]], entry: Interface) -> dict[str, int]:
    for port, array in given:
        if array.ndim != len(port.shape):
            raise _Mismatch(_wrong_shape(port, array, {}))
    return entry.sizes_of([array for _, array in given])


def _converted(array: Array, port: Port) -> Array:
    """Accepts any type that represents the same numbers, such as NumPy's default float64 and int64."""
    own = port.leaf.dtype
    if array.dtype == dtypes.BF16:
        array = array.astype(np.float32)
    elif array.dtype == "V1" and own.kind in "Vf" and own.itemsize == 1:
        array = array.view(own)  # NumPy saves every type of 8 bits or fewer as one anonymous byte
    elif array.dtype.kind not in ("biufc" if dtypes.is_complex(own) else "biuf"):
        raise _Mismatch(f"{port.name} is {array.dtype}, and the artifact wants {own}.")
    converted = as_port(array, port)
    if converted.dtype.kind in "biu" and not np.array_equal(converted, array):
        raise _Mismatch(f"{port.name} is {array.dtype}, with values that the artifact's {own} cannot hold.")
    return converted


def format_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
