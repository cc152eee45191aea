"""Classifies the page's files into the parts of a request. The page's script only describes the files."""

from pathlib import PurePosixPath

from pydantic import BaseModel

from jax2tflite.files import roles

ASK, SKIP = "", "skip"


class Dropped(BaseModel):
    name: str
    start: str
    """The first bytes, as Latin-1."""
    members: list[str] = []
    """The names in a zip."""
    chosen: str | None = None
    """The part that the user chose for it."""

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath(PurePosixPath(self.name).name or "unnamed")


class FileList(BaseModel):
    files: list[Dropped]
    signatures: list[list[str]] = []
    """The input names of each artifact that has been inspected."""


class Classification(BaseModel):
    part: str
    """A part's name, or ASK where the user must choose, or SKIP for a file that is not sent."""
    checkpoint: str
    """The same for all shards of one checkpoint."""


def classify(file_list: FileList) -> list[Classification]:
    found = [(file, file.chosen or _role(file)) for file in file_list.files]
    weights = set(roles.without_copies([file.path for file, role in found if role == "weights"]))
    checkpoints = set(map(roles.checkpoint_name, weights))

    def part(file: Dropped, role: str) -> str:
        match role:
            case "weights":
                return SKIP if file.path not in weights else "weights" if len(checkpoints) == 1 else ASK
            case "unsupported":
                return SKIP if weights else "weights"  # The refusal says which formats are read.
            case "ambiguous":
                return "samples" if roles.are_samples(file.members, file_list.signatures, bool(weights)) else ASK
        return role

    return [
        Classification(part=file.chosen or part(file, role), checkpoint=roles.checkpoint_name(file.path).name)
        for file, role in found
    ]


def _role(file: Dropped) -> str:
    """Unlike the files of a folder, each was picked by the user, so it is meant for some part whatever its name."""
    if roles.is_macos_metadata(file.path):
        return SKIP
    if file.start[4:8] == "TFL3":
        return "model"
    suffix = _suffix_by_content(file)
    if (role := roles.role_of(file.path, lambda: file.members, suffix)) != "other":
        return role
    match suffix or file.path.suffix.lower():
        case ".npy" | ".txt":
            return "samples"
        case ".json" | ".jinja":
            return "tokenizer"
        case ".npz" | ".zip" | ".safetensors" | ".msgpack":
            return ASK
    return "artifact"  # If it is not one, its inspection says what it is.


def _suffix_by_content(file: Dropped) -> str | None:
    if file.start[4:9] == "\0\0\0\0{":  # 64 bits of length, then JSON
        return ".safetensors"
    if file.start.startswith("\x93NUMPY"):
        return ".npy"
    if file.start.startswith("PK\x03\x04") and not any(name.endswith(".pkl") for name in file.members):
        return ".npz" if roles.holds_only_arrays(file.members) else ".zip"
    return None
