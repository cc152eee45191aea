"""The files that a path on this machine stands for. `roles` classifies a folder's files."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from jax2tflite.files.roles import ORBAX_METADATA, Listing, is_index, metadata_parts_of
from jax2tflite.schemas.declarations import FORMATS
from jax2tflite.schemas.problem import InvalidOption, InvalidTokenizer, InvalidWeights, listed
from jax2tflite.schemas.task import METADATA_PARTS

StrPath = str | os.PathLike[str]

TOKENIZER_MODELS = ("tokenizer.json", "tokenizer.model")
"""A tokenizer needs one of these. The second, a SentencePiece model, is used only without the first."""
TOKENIZER_FILES = (
    *TOKENIZER_MODELS,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
    "config.json",
)
WRITE_A_TOKENIZER = "`AutoTokenizer.from_pretrained(name).save_pretrained(folder)` writes one."
_ORBAX_DEPTH = 4
"""A run's folder may hold a `CheckpointManager`'s, which has one for each step, and in that one for each item."""


def files_of(part: str, path: Path, samples: Iterable[Path] = ()) -> list[Path]:
    """The files that the user's path for this part stands for. Only an Orbax checkpoint stays a folder.

    Files that the user gave as `samples` are never taken for weights.
    """
    if not path.exists():
        raise InvalidOption(f"{path} does not exist.")
    if part == "weights" and path.is_dir():
        marks = [mark for depth in range(_ORBAX_DEPTH) for mark in path.glob("*/" * depth + ORBAX_METADATA)]
        taken = {os.path.realpath(x) for x in samples}
        files = {x for x in (*path.iterdir(), *marks) if os.path.realpath(x) not in taken}
        return checkpoint_among(files, path, str(path))
    if part == "tokenizer" and path.is_dir():
        if not any((path / name).is_file() for name in TOKENIZER_MODELS):
            raise InvalidTokenizer(f"{path} holds no tokenizer.json. {WRITE_A_TOKENIZER}")
        return [path / name for name in tokenizer_among(lambda name: (path / name).is_file())]
    if part in METADATA_PARTS and path.is_dir():
        if not (found := _listing(path.iterdir(), path, str(path)).for_metadata(part)):
            raise InvalidOption(f"No file in {path} is named as one for `{part}`. Give the file itself.")
        return [path / name for name in found]
    if not path.is_file():
        raise InvalidOption(f"{path} is not a regular file.")
    if part == "weights" and is_index(path):
        beside = _listing(path.parent.iterdir(), path.parent, str(path.absolute().parent))
        return [path.parent / shard for shard in beside.shards_of(PurePosixPath(path.name))]
    return [path]


def all_files_of(part: str, given: StrPath | Sequence[StrPath] | None, samples: Sequence[StrPath] = ()) -> list[Path]:
    """Like `files_of`, for no path, one or several."""
    paths = [given] if isinstance(given, str | os.PathLike) else given or []
    return [file for path in paths for file in files_of(part, Path(path), map(Path, samples))]


def tokenizer_among(exists: Callable[[str], bool]) -> list[str]:
    """The names of the files to read from a tokenizer's folder."""
    unused = list(filter(exists, TOKENIZER_MODELS))[1:]
    return [name for name in TOKENIZER_FILES if exists(name) and name not in unused]


def tokenizer_files(given: StrPath | Mapping[str, StrPath] | None, format_name: str) -> dict[str, Path]:
    """A valid tokenizer's files, by their published names."""
    named = given if isinstance(given, Mapping) else {file.name: file for file in all_files_of("tokenizer", given)}
    check_tokenizer(list(named), format_name)
    return {name: Path(path) for name, path in named.items()}


def check_tokenizer(names: Sequence[str], format_name: str) -> None:
    """Validate a tokenizer's files, which are identified by their Hugging Face names."""
    if names and not FORMATS[format_name].takes_tokenizer:
        raise InvalidOption("`tokenizer` has no effect without format=litertlm.")
    if odd := [repr(name) for name in names if name not in TOKENIZER_FILES or names.count(name) > 1]:
        raise InvalidTokenizer(
            f"The tokenizer has the files {listed(odd)}. Send each once, by its name: {listed(TOKENIZER_FILES)}."
        )
    if FORMATS[format_name].takes_tokenizer and set(TOKENIZER_MODELS).isdisjoint(names):
        raise InvalidTokenizer(
            f"format={format_name} needs `tokenizer`: the model's Hugging Face folder, or its tokenizer.json and the "
            f"JSON files beside that. {WRITE_A_TOKENIZER}"
        )


def check_metadata_files(files: Mapping[str, Sequence[Path]], task: str) -> None:
    """Validates that a request has the class names and the vocabulary that its MediaPipe task takes."""
    taken = metadata_parts_of(task)
    if unused := [part for part, paths in files.items() if paths and part not in taken]:
        raise InvalidOption(
            f"`{unused[0]}` has no effect with task={task}. Leave it out, or set a `task` that takes it."
        )
    if "vocabulary" in taken and len(files["vocabulary"]) != 1:
        raise InvalidTokenizer(f"task={task} needs one `vocabulary`: the model's vocab.txt or tokenizer.json.")


def checkpoint_among(paths: Iterable[Path], folder: Path, where: str) -> list[Path]:
    """The one checkpoint among these paths in `folder`, which the user has said holds weights."""
    listing = _listing(paths, folder, where)
    if found := listing.checkpoint("give the checkpoint's own files as `weights`"):
        return [folder / path for path in found]
    samples = [str(path) for path in listing.having("samples")]
    hint = f" These are taken for samples: {listed(samples)}. If one is weights, give that file." if samples else ""
    raise InvalidWeights(f"{where} holds no .safetensors, .msgpack or .npz of weights, and no Orbax checkpoint.{hint}")


def _listing(paths: Iterable[Path], folder: Path, where: str) -> Listing:
    files = (PurePosixPath(path.relative_to(folder)) for path in paths if path.is_file())
    return Listing(files, lambda path: (folder / path).open("rb"), where)
