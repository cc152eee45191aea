"""Classifies files by role. Folders and zips of weights, a registry's model versions and the page all use this rule.

A file that is wrongly taken for samples gives an error, since samples must fit the model's inputs. One that is wrongly
taken for weights gives a wrong model that passes. So a file is weights only if its format, its name or its arrays'
names say so, and the user is asked about the rest.
"""

import json
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import PurePath, PurePosixPath
from typing import IO, Literal, TypeVar

from jax2tflite.schemas.problem import InvalidOption, InvalidWeights, listed

P = TypeVar("P", bound=PurePath)
Role = Literal["artifact", "samples", "weights", "ambiguous", "unsupported", "other"]
"""`ambiguous` may be samples or weights. `unsupported` is a checkpoint in a format that is never loaded."""

ORBAX_METADATA = "_METADATA"
_INDEX = ".index.json"
_FORMATS = (".safetensors", ".msgpack", ".npz")
_OTHER_FORMATS = (".pt", ".pth", ".ckpt", ".eqx", ".h5", ".hdf5", ".keras", ".gguf")
_CONTAINERS = (".pkl", ".pickle", ".joblib", ".bin", ".npy", ".zip", ".tar", ".gz", ".tgz")
"""These hold a checkpoint only if their name says so."""

_SAMPLES_NAME = re.compile(r"(sample|input|example|batch|batche|(?<![a-z])data|dataset)s?(?![a-z])|calib")
_WEIGHTS_NAME = re.compile(
    r"weight|param|checkpoint|ckpt|variables|batch_stats"
    r"|^(model|flax|pytorch|tf|state|best|final|last|latest|step|epoch|shard|of|tar|[\W\d_])++$"
)
_OPTIMIZER_NAME = re.compile(r"optimizer|opt_state")
_FLAX_NAME = re.compile(r"checkpoint_\d+")  # `flax.training.checkpoints` writes a .msgpack without the suffix.
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(?=\.)|(?<!step)(?<!epoch)(?<!ckpt)(?<!checkpoint)[-_.]0*\d\d?(?=\.\w+$)")
_HUGGING_FACE = ("model.safetensors", "flax_model.msgpack")
_METADATA_NAMES = {
    "class_names": re.compile(r"(.*(label|class(?!if)|categor|synset).*\.(txt|csv|tsv|json)|.*\.names)"),
    "vocabulary": re.compile(r".*vocab.*\.(txt|json)"),
}
_HUGGING_FACE_METADATA = {"class_names": "config.json", "vocabulary": "tokenizer.json"}


def metadata_parts_of(task: str) -> list[str]:
    """The files that this MediaPipe task takes."""
    takes = {"class_names": task.endswith(("classification", "segmentation")), "vocabulary": task.startswith("text")}
    return [part for part, is_taken in takes.items() if is_taken]


def metadata_part(path: PurePath) -> str | None:
    """`class_names` or `vocabulary`, if the file's name says so."""
    name = path.name.lower()
    fits = (x for x, pattern in _METADATA_NAMES.items() if pattern.fullmatch(name) or name == _HUGGING_FACE_METADATA[x])
    return max(fits, default=None)  # class_vocab.txt is a vocabulary


def is_macos_metadata(path: PurePath) -> bool:
    return any(part.startswith("._") or part in ("__MACOSX", ".DS_Store") for part in path.parts)


def is_index(path: PurePath) -> bool:
    return path.name.lower().endswith(_INDEX)


def is_named_as_samples(path: PurePath) -> bool:
    return bool(_SAMPLES_NAME.search(path.stem.lower()))


def role_of(path: PurePath, members: Callable[[], Sequence[str]], suffix: str | None = None) -> Role:
    """`members` lists a zip, and is called only if the name does not decide. `suffix` replaces the name's own."""
    name = PurePosixPath(path.name.lower().removesuffix(_INDEX))
    suffix = suffix or (".msgpack" if _FLAX_NAME.fullmatch(name.name) else name.suffix)
    as_samples, as_weights = is_named_as_samples(name), bool(_WEIGHTS_NAME.search(name.stem))
    if suffix == ".jaxexport":
        return "artifact"
    if _OPTIMIZER_NAME.fullmatch(name.stem):
        return "other"
    if suffix == ".npz":
        return _role_of_arrays(members()) if as_samples == as_weights else "samples" if as_samples else "weights"
    if suffix in _FORMATS:
        return "ambiguous" if as_samples and not as_weights else "weights"
    if as_samples and (suffix == ".npy" or not as_weights):
        return "samples" if suffix == ".npy" else "other"
    if suffix == ".zip" and _holds_a_checkpoint(members(), as_weights):
        return "weights"
    return "unsupported" if suffix in _OTHER_FORMATS or (suffix in _CONTAINERS and as_weights) else "other"


def _holds_a_checkpoint(members: Sequence[str], is_named_so: bool) -> bool:
    if members and holds_only_arrays(members):
        return is_named_so
    paths = map(PurePosixPath, members)
    return any(x.name == ORBAX_METADATA or role_of(x, list) in ("weights", "ambiguous") for x in paths)


def _role_of_arrays(members: Sequence[str]) -> Role:
    """Only samples have positional arrays or expected outputs, and only weights have separators in their names."""
    arrays = _array_names(members)
    if any(re.match(r"arr_\d+$|expected_", name) for name in arrays):
        return "samples"
    return "weights" if any(re.search(r"[/.]", name) for name in arrays) else "ambiguous"


def are_samples(members: Sequence[str], signatures: Iterable[Sequence[str]], has_weights: bool) -> bool:
    """Decides an ambiguous .npz by the names of each artifact's inputs: it has them all, or weights give the rest."""
    arrays = set(_array_names(members))
    inputs = {name for name in arrays if not re.match(r"labels(_|$)", name)}
    return bool(arrays) and any(inputs <= {*each} and (has_weights or {*each} <= arrays) for each in signatures)


def _array_names(members: Iterable[str]) -> list[str]:
    return [name.removesuffix(".npy") for name in members if not is_macos_metadata(PurePosixPath(name))]


def holds_only_arrays(members: Iterable[str]) -> bool:
    """Whether a zip is an .npz."""
    return all(name.endswith((".npy", "/")) or is_macos_metadata(PurePosixPath(name)) for name in members)


def members_of(file: IO[bytes]) -> list[str]:
    """The names in a zip. Empty for any other file, whose error is reported when it is read."""
    with file:
        try:
            return zipfile.ZipFile(file).namelist()
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            return []


def checkpoint_name(file: P) -> P:
    """The same for all the shards of one checkpoint, and for their index."""
    return file.with_name(_SHARD_NUMBER.sub("", file.name.lower().removesuffix(_INDEX)) or file.name)


def without_copies(files: Collection[P]) -> list[P]:
    """A Hugging Face folder may hold its one checkpoint in both formats. The .safetensors is read."""
    preferred, copy = _HUGGING_FACE
    names = set(map(checkpoint_name, files))
    return [x for x in files if checkpoint_name(x).name != copy or x.with_name(preferred) not in names]


class Listing:
    """Files by their paths within one folder, zip or model version, which `where` names in messages."""

    def __init__(
        self, paths: Iterable[PurePosixPath], open_file: Callable[[PurePosixPath], IO[bytes]], where: str
    ) -> None:
        self._open, self._where = open_file, where
        self.paths = sorted(path for path in paths if not is_macos_metadata(path))
        self.orbax_folders = [path.parent for path in self.paths if path.name == ORBAX_METADATA]
        self._roles: dict[PurePosixPath, Role] = {}

    def having(self, role: Role) -> list[PurePosixPath]:
        loose = [path for path in self.paths if set(path.parents).isdisjoint(self.orbax_folders)]
        return [path for path in loose if self._role(path) == role]

    def _role(self, path: PurePosixPath) -> Role:
        if path not in self._roles:
            self._roles[path] = role_of(path, lambda: members_of(self._open(path)))
        return self._roles[path]

    def checkpoint(self, remedy: str) -> list[PurePosixPath]:
        """The files of the one checkpoint, or its Orbax folder, or nothing. `remedy` says how a user names it."""
        weights = without_copies(self.having("weights"))
        found = {index: self.shards_of(index) for index in filter(is_index, weights)}
        indexed = {*found, *(shard for shards in found.values() for shard in shards)}
        if ambiguous := [str(path) for path in self.having("ambiguous") if path not in indexed]:
            raise InvalidWeights(
                f"{self._where} holds {listed(ambiguous)}, which may be samples or weights. Put `samples` or "
                f"`weights` in the name of an .npz, or {remedy}."
            )
        for path in (path for path in weights if path not in indexed):
            found.setdefault(checkpoint_name(path), []).append(path)
        found |= {folder: [folder] for folder in self.orbax_folders}
        if len(found) > 1:
            kind = "Orbax checkpoints" if len(found) == len(self.orbax_folders) else "checkpoints"
            names = listed([str(key if key in indexed else files[0]) for key, files in found.items()])
            raise InvalidWeights(f"{self._where} holds several {kind}: {names}. Keep one, or {remedy}.")
        if not found and (unsupported := self.having("unsupported")):
            raise InvalidWeights(
                f"{self._where} holds {listed(list(map(str, unsupported)))}, in a format that is never loaded. Save "
                f"the weights as .safetensors, .npz, Flax's .msgpack or an Orbax checkpoint, or {remedy}."
            )
        return next(iter(found.values()), [])

    def for_metadata(self, part: str) -> list[PurePosixPath]:
        """The one file of class names, or the one vocabulary, or nothing. A Hugging Face file is the last resort."""
        found = [path for path in self.paths if metadata_part(path) == part]
        if len(own := [path for path in found if path.name != _HUGGING_FACE_METADATA[part]]) > 1:
            raise InvalidOption(
                f"{self._where} holds several files for `{part}`: {listed([*map(str, own)])}. Keep one."
            )
        return own or found[:1]

    def shards_of(self, index: PurePosixPath) -> list[PurePosixPath]:
        named = f"{index} in {self._where}"
        try:
            with self._open(index) as file:
                names = set(json.loads(file.read().decode("utf-8-sig"))["weight_map"].values())
            shards = sorted(index.parent / name for name in names)
        except UnicodeError:
            raise InvalidWeights(f"The index {named} is not UTF-8. Save it as that.") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            shards = []
        if not shards:
            raise InvalidWeights(f"The index {named} is not JSON with a `weight_map` of file names.")
        if missing := [shard.name for shard in shards if shard not in self.paths]:
            raise InvalidWeights(
                f"The index {named} lists shards that are not beside it: {listed(missing)}. Download those too."
            )
        return shards
