"""The samples on which a finished model is run, by its own signatures and input names."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jax2tflite.emitter.frontend.artifact import Leaf
from jax2tflite.emitter.frontend.artifact.names import LeafPath
from jax2tflite.emitter.frontend.constraints import Constraints
from jax2tflite.emitter.frontend.entry import Entry, Port
from jax2tflite.emitter.ir import Array, DType, dims
from jax2tflite.emitter.parity.samples import Sample, read_samples
from jax2tflite.emitter.release.subject import Subject
from jax2tflite.emitter.runtimes.binding import Mismatch, bind
from jax2tflite.emitter.tflite import shape_of
from jax2tflite.schemas import InvalidSamples, Limits
from jax2tflite.schemas.release import DeclaredSignature, DeclaredTensor

Samples = Mapping[str, Sequence[Sample]]


def renamed(sample: Sample, names: Mapping[str, str]) -> Sample:
    """With each input under the name that `names` has for it."""
    return dataclasses.replace(sample, inputs={new: sample.inputs[old] for old, new in names.items()})


def from_entries(model: Subject, entries: Sequence[Entry], samples: Samples) -> Samples:
    """From samples by the artifacts' names, which another converter's model may not have."""
    found = {}
    for entry in entries:
        with contextlib.suppress(Mismatch):  # The parity check reports it.
            key, indices = model.stored.key_for(entry.name), bind(model.stored, entry.external).inputs
            own = {index: name for name, index in model.bindings[key].inputs.items()}
            names = {name: own[index] for name, index in indices.items()}
            found[key] = [renamed(sample, names) for sample in samples.get(entry.name, [])]
    return found


def from_files(model: Subject, paths: Sequence[Path], limits: Limits) -> Samples:
    """Call this inside a `workspace`."""
    try:
        return read_samples(paths, list(map(_Declared, model.signatures.values())), limits, with_expected=False)
    except InvalidSamples as refusal:
        refusal.args = (str(refusal).replace("the artifact", "the model"),)
        raise


def generated(model: Subject, signature: str) -> Sample:
    """In the shapes that the file has. Integers and booleans are 1, which suits indices, counts and masks."""
    random, inputs = np.random.default_rng(0), {}
    for x in model.signatures[signature].inputs:
        shape, dtype = shape_of(model.tensor(signature, model.bindings[signature].inputs[x.name])), real_type(x)
        inputs[x.name] = np.asarray(random.standard_normal(shape) if dtype.kind in "fc" else np.ones(shape), dtype)
    return Sample("random inputs", "generated", inputs, {})


def real_type(x: DeclaredTensor) -> DType:
    """The type of the numbers that a tensor stands for. A type that NumPy lacks fails when the model runs."""
    return np.dtype(x.dtype if not x.scale and x.dtype in np.sctypeDict else "float32")


class _Declared:
    """A signature as `read_samples` takes one. The file does not say which of its variable sizes must be equal."""

    def __init__(self, signature: DeclaredSignature) -> None:
        self.name, self.constraints = signature.name, Constraints([], [], [])
        self.inputs = [_port(i, x) for i, x in enumerate(signature.inputs)]
        self.outputs: list[Port] = []

    def sizes_of(self, inputs: Sequence[Array]) -> dict[str, int]:
        pairs = (pair for port, array in zip(self.inputs, inputs) for pair in zip(port.shape, array.shape))
        return {str(size): actual for size, actual in pairs if dims.is_symbolic(size)}


def _port(position: int, x: DeclaredTensor) -> Port:
    shape = tuple(dims.variable(f"n{position}_{axis}") if size < 0 else size for axis, size in enumerate(x.shape))
    return Port(position, Leaf(x.name, tuple(map(str, shape)), real_type(x), x.dtype, LeafPath((), (), ())), shape)
