"""Classifies the page's files into the parts of a request. The page's script only describes the files."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from pydantic import BaseModel

from jax2tflite.files import roles
from jax2tflite.files.folders import TOKENIZER_FILES
from jax2tflite.schemas.declarations import FORMATS, FormatName
from jax2tflite.schemas.inspection import Tensor
from jax2tflite.schemas.options import TaskName
from jax2tflite.service.web import samples

ASK, UNUSED, HIDDEN = "", "unused", "hidden"
_NOT_FOR_CHAT = "Only a chat model takes {}. For one, choose Chat below."


class Dropped(BaseModel):
    name: str
    start: str
    """The first bytes, as Latin-1."""
    members: list[str] = []
    """The names in a zip."""
    shapes: dict[str, list[int]] | None = None
    """Of the arrays in an .npz or .npy, if they could all be read."""
    is_refused: bool = False
    """Whether an inspection found that it is no artifact."""
    chosen: str | None = None
    """The part that the user chose for it."""

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath(PurePosixPath(self.name).name or "unnamed")


class FileList(BaseModel):
    files: list[Dropped]
    signatures: list[list[Tensor]] = []
    """The inputs of each artifact that has been inspected."""
    format: FormatName = "tflite"
    gradient: bool = False
    task: TaskName = "none"


class Classification(BaseModel):
    part: str
    """A part's name; ASK where the user must choose; UNUSED if it is not sent; HIDDEN if it is not even listed."""
    fault: str
    """Why the file cannot be used, if it cannot."""
    checkpoint: str
    """The same for all shards of one checkpoint."""


def classify(file_list: FileList) -> list[Classification]:
    """A file with a fault is left out, unless the user chose its part or a model without it would be another model."""
    found = [(file, file.chosen or _role(file, file_list)) for file in file_list.files]
    weights = set(roles.without_copies([file.path for file, role in found if role == "weights"]))
    checkpoints = set(map(roles.checkpoint_name, weights))
    names = [[x.name for x in inputs] for inputs in file_list.signatures]

    models = [file for file, role in found if role in ("baseline", "model")]

    def part_and_fault(file: Dropped, role: str) -> tuple[str, str]:
        match role:
            case "model" if models[1:]:
                return _old_or_new(file, models), ""
            case "weights" if file.path not in weights:
                return UNUSED, "It is a copy of the .safetensors."
            case "weights":
                return "weights" if len(checkpoints) == 1 else ASK, ""
            case "unsupported":
                fault = "Checkpoints in this format are never loaded. Save it as .safetensors, .npz or .msgpack."
                return UNUSED if weights else "weights", fault
            case "ambiguous" if not roles.are_samples(file.members, names, bool(weights)):
                return ASK, ""
            case "ambiguous":
                return "samples", ""
        return role, ""

    parts = [part_and_fault(*each) for each in found]
    may_have_weights = any(part in ("weights", ASK) for part, _ in parts)
    results = []
    for file, (part, fault) in zip(file_list.files, parts):
        if not fault and (fault := _fault(file, part, file_list, may_have_weights)):
            part = UNUSED
        checkpoint = roles.checkpoint_name(file.path).name
        results.append(Classification(part=file.chosen or part, fault=fault, checkpoint=checkpoint))
    return results


def _old_or_new(file: Dropped, models: Sequence[Dropped]) -> str:
    """Of two models, the first is the baseline, unless the user has said what the other one is."""
    if len(models) > 2:
        return ASK
    first, second = models
    other = second if file is first else first
    is_old = other.chosen == "model" if other.chosen else file is first
    return "baseline" if is_old else "model"


def _fault(file: Dropped, part: str, file_list: FileList, has_weights: bool) -> str:
    is_chat, suffix = FORMATS[file_list.format].takes_tokenizer, _suffix_by_content(file)
    match part:
        case "artifact" if file.is_refused:
            return "It is no artifact, nor any other file that a conversion takes."
        case "tokenizer" if not is_chat:
            return _NOT_FOR_CHAT.format("a tokenizer's files")
        case "class_names" | "vocabulary" if part not in roles.metadata_parts_of(file_list.task):
            return "Only some MediaPipe tasks take such a file. Choose the task below, or remove the file."
        case "samples" if is_chat:
            return "A chat model's samples are text, in a .txt." if suffix else ""
        case "samples" if file.path.suffix.lower() == ".txt" and not suffix:
            return _NOT_FOR_CHAT.format("text as samples") + " Other models take an .npz or .npy."
        case "samples" if suffix not in (".npz", ".npy") or (suffix == ".npz" and not file.members):
            return "It is not a readable .npz or .npy. Save samples with `np.savez(file, name=array, ...)`."
        case "samples" if file.shapes is not None and not file_list.gradient:  # a gradient has inputs of its own
            return samples.misfit(file.shapes, file_list.signatures, has_weights)
    return ""


def _role(file: Dropped, file_list: FileList) -> str:
    """Unlike the files of a folder, each was picked by the user, so it is meant for some part whatever its name."""
    if roles.is_macos_metadata(file.path):
        return HIDDEN
    if file.start[4:8] == "TFL3":
        return "model"
    suffix = _suffix_by_content(file)
    if not suffix and (part := _metadata_part(file.path, file_list)):
        return part
    if (role := roles.role_of(file.path, lambda: file.members, suffix)) != "other":
        return role
    match suffix or file.path.suffix.lower():
        case ".npy" | ".txt":
            return "samples"
        case ".json" | ".jinja":
            return "tokenizer"
        case ".model" if file.path.name in TOKENIZER_FILES:
            return "tokenizer"
        case ".npz" | ".zip" | ".safetensors" | ".msgpack":
            return ASK
    return "artifact"  # If it is not one, its inspection says what it is.


def _metadata_part(path: PurePosixPath, file_list: FileList) -> str | None:
    """With a task, any text is for its metadata. Without one, only a file that is named so and is no tokenizer's."""
    named, taken = roles.metadata_part(path), roles.metadata_parts_of(file_list.task)
    if not taken:
        return None if FORMATS[file_list.format].takes_tokenizer or path.name in TOKENIZER_FILES else named
    if path.suffix.lower() in (".txt", ".csv", ".tsv", ".json") and path.name not in TOKENIZER_FILES:
        return named or taken[0]
    return named


def _suffix_by_content(file: Dropped) -> str | None:
    if file.start[4:9] == "\0\0\0\0{":  # 64 bits of length, then JSON
        return ".safetensors"
    if file.start.startswith("\x93NUMPY"):
        return ".npy"
    if file.start.startswith("PK\x03\x04") and not any(name.endswith(".pkl") for name in file.members):
        return ".npz" if roles.holds_only_arrays(file.members) else ".zip"
    return None
