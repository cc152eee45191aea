"""What each MediaPipe task requires of a model, and the metadata with which it runs one.

MediaPipe only prepares the inputs and reads the outputs. The model computes what the artifact does, so that the parity
check covers the file, and a model that does not fit its task is refused with what to change.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from jax2tflite.emitter.frontend.entry import Entry, Port
from jax2tflite.emitter.ir import F32, I32, Array, Program, dims, ops
from jax2tflite.emitter.parity.samples import Sample
from jax2tflite.emitter.tflite import ModelFile, standard_metadata as metadata
from jax2tflite.files.names import read_class_names, read_vocabulary
from jax2tflite.schemas import InvalidOption, Obstacle, Options, Source, Unsupported, listed
from jax2tflite.schemas.problem import InvalidClassNames

_TEXT_INPUTS = ("ids", "mask", "segment_ids")
"""MediaPipe finds a text model's inputs by these names in the metadata."""
_VOCABULARY = "vocab.txt"
_NO_CONTROL_FLOW = (
    "MediaPipe Tasks takes no model with a loop or a branch. Unroll the loop, as with `lax.scan(..., unroll=True)`, "
    "and write a branch as `jnp.where`."
)


class MediaPipeTask:
    """Constructing one validates the signature and reads the files, so that a mistake is refused before compiling."""

    def __init__(
        self, entries: Sequence[Entry], options: Options, class_names: Sequence[Path], vocabulary: Sequence[Path]
    ) -> None:
        self._options, self._entry = options, entries[0]
        self._medium, self._purpose = options.task.split("_")
        if entries[1:]:
            raise self._misfit("runs one signature", "Convert one artifact, without `gradient`.")
        if options.npu_compile:
            raise self._misfit("runs no model that Vela compiled", "Leave `npu_compile` out.")
        self._files = {_VOCABULARY: read_vocabulary(vocabulary[0])} if vocabulary else {}
        self._inputs = {"image": self._image, "audio": self._audio, "text": self._text}[self._medium]()
        self._has_names = bool(class_names)
        self._outputs = self._described_outputs(class_names)

    def write(self, model: ModelFile, programs: Iterable[Program], path: Path) -> None:
        if len(model.subgraphs) > 1:
            origins = [x.origin for program in programs for x in program.values if isinstance(x, ops.Control)]
            places = [(x.op, x.source) if x else ("while", Source()) for x in origins]
            if not places:
                raise self._misfit("takes a model of one subgraph, and no state", "Convert a stateless function.")
            raise Unsupported([Obstacle(op=op, reason=_NO_CONTROL_FLOW, source=source) for op, source in places])
        custom = [metadata.no_activation()] if self._purpose == "segmentation" else []
        described = metadata.subgraph(
            self._inputs, self._outputs, _VOCABULARY if self._medium == "text" else None, custom
        )
        metadata.write(model, path, self._options.task, described, self._files)

    def notes(self, samples: Mapping[str, Sequence[Sample]]) -> list[str]:
        notes = []
        if self._purpose != "embedding" and not self._has_names:
            notes.append("MediaPipe will give the classes no names. Pass a file of them as `class_names`.")
        mean, std = self._options.image_mean, self._options.image_std
        images = [x for sample in samples.get(self._entry.name, []) for x in sample.inputs.values()]
        if images and mean is not None and std is not None:
            (low, high), least, most = ((0 - mean) / std, (255 - mean) / std), *_span(images)
            if least < low - (high - low) / 10 or most > high + (high - low) / 10 or most - least < (high - low) / 10:
                notes.append(
                    f"MediaPipe will give the model pixels from {low:g} to {high:g}, but the samples run from "
                    f"{least:g} to {most:g}. Check `image_mean` and `image_std`."
                )
        return notes

    def _misfit(self, requirement: str, remedy: str) -> InvalidOption:
        return InvalidOption(f"task={self._options.task} {requirement}. {remedy}")

    def _require(self, port: Port, is_met: object, form: str, remedy: str = "") -> None:
        if not is_met:
            side = "takes the input" if port in self._entry.inputs else "reads the output"
            requirement = f"{side} {port.name} as {form}, and it is {port.described().spelled}"
            raise self._misfit(requirement, remedy or "Convert or reshape it in the function.")

    def _require_fixed(self, port: Port, sizes: dims.Shape) -> None:
        if names := sorted({name for size in sizes for name in dims.variables(size)}):
            pins = ",".join(
                f"{name}={1 if port.shape[1:] and name in dims.variables(port.shape[0]) else 'SIZE'}" for name in names
            )
            raise self._misfit(
                f"needs fixed sizes, and {port.name} is {port.described().spelled}", f"Pass `dims={pins}`."
            )

    def _only_input(self) -> Port:
        if len(ports := self._entry.inputs) != 1:
            raise self._misfit(
                f"gives the model one input, and it has {listed([port.name for port in ports]) or 'none'}",
                "Bind the others as `weights`, or fix them in the function.",
            )
        self._require_fixed(ports[0], ports[0].shape)
        return ports[0]

    def _image(self) -> list[metadata.Table]:
        port, mean, std = self._only_input(), self._options.image_mean, self._options.image_std
        fits = len(port.shape) == 4 and port.shape[::3] == (1, 3) and port.dtype.name in ("float32", "uint8")
        self._require(port, fits, "float32 or uint8 RGB of the shape [1, height, width, 3]")
        if port.dtype != F32:
            if mean is not None or std is not None:
                raise self._misfit(
                    "gives a uint8 input the pixels as they are", "Leave `image_mean` and `image_std` out."
                )
            return [metadata.image(port.name, None)]
        if mean is None or std is None or std < 1:
            raise self._misfit(
                "gives a float input `(pixel - image_mean) / image_std`, for pixels from 0 to 255",
                "Pass both on that scale: 0 and 255 for inputs from 0 to 1, or 127.5 and 127.5 for -1 to 1.",
            )
        return [metadata.image(port.name, (mean, std))]

    def _audio(self) -> list[metadata.Table]:
        port = self._only_input()
        fits = port.dtype == F32 and port.shape and port.shape[:-1] in ((), (1,))
        remedy = "Take one channel of the waveform, from -1 to 1, and compute any spectrogram in the function."
        self._require(port, fits, "float32 of the shape [samples] or [1, samples]", remedy)
        if not self._options.sample_rate:
            raise self._misfit("resamples audio to the model's rate", "Pass that as `sample_rate`, such as 16000.")
        return [metadata.audio(port.name, self._options.sample_rate)]

    def _text(self) -> list[metadata.Table]:
        """An artifact has no name for an unused argument, so such an input takes whichever place is left."""
        ports = self._entry.inputs
        named = [_text_input(port) if port.position in self._entry.artifact.kept else None for port in ports]
        found = [name for name in named if name]
        if len(ports) != len(_TEXT_INPUTS) or len(set(found)) < len(found):
            raise self._misfit(
                "gives the model token IDs, a mask and segment IDs, which it tells apart by name, and the inputs are "
                f"{listed([port.name for port in ports]) or 'none'}",
                "Take all three, even if some are unused, as in "
                "`lambda input_ids, attention_mask, token_type_ids: f(input_ids, attention_mask)`.",
            )
        for port in ports:
            self._require_fixed(port, port.shape[:-1])
            fits = port.dtype == I32 and port.shape[:-1] == (1,) and port.shape == ports[0].shape
            self._require(port, fits, "int32 of the shape [1, tokens], as all its inputs")
        others = (name for name in _TEXT_INPUTS if name not in found)
        return [metadata.features(name or next(others)) for name in named]

    def _described_outputs(self, class_names: Sequence[Path]) -> list[metadata.Table]:
        ports, is_mask = self._entry.outputs, self._purpose == "segmentation"
        if is_mask and len(ports) != 1:
            raise self._misfit(f"reads one output, and there are {len(ports)}", "Return only the scores of the pixels.")
        for port in ports:
            self._require_fixed(port, port.shape)
            fits = port.dtype == F32 and len(port.shape) == (4 if is_mask else 2) and port.shape[0] == 1
            form = "height, width, classes" if is_mask else "size" if self._purpose == "embedding" else "classes"
            self._require(port, fits, f"float32 of the shape [1, {form}]", "Return only that from the function.")
        if class_names and len(class_names) != len(ports):
            raise InvalidClassNames(
                f"The model's outputs are {listed([port.name for port in ports])}, and `class_names` has "
                f"{len(class_names)} of {len(ports)} files. Give one for each output, in that order."
            )
        labels: dict[Port, str] = {}
        for number, (port, path) in enumerate(zip(ports, class_names)):
            labels[port] = f"labels_{number}.txt" if ports[1:] else "labels.txt"
            self._files[labels[port]] = read_class_names(path, port.shape[-1], f"the output {port.name}")
        return [(metadata.masks if is_mask else metadata.features)(port.name, labels.get(port)) for port in ports]


def _text_input(port: Port) -> str:
    if port.role == "mask":
        return "mask"
    return "segment_ids" if re.search("segment|type", port.name, re.IGNORECASE) else "ids"


def _span(arrays: Sequence[Array]) -> tuple[float, float]:
    return min(float(x.min()) for x in arrays), max(float(x.max()) for x in arrays)
