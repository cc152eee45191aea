"""Which files of a published folder a task takes. It reads only names, and an index's list of shards."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from typing import TypeVar

from jax2tflite.schemas.problem import InvalidOption, InvalidTokenizer, InvalidWeights, listed

P = TypeVar("P", bound=PurePath)

ORBAX_METADATA = "_METADATA"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
    "config.json",
)
WRITE_A_TOKENIZER = "`AutoTokenizer.from_pretrained(name).save_pretrained(folder)` writes one."
_INDEX = ".index.json"
_CHECKPOINTS = (".safetensors", ".msgpack", ".npz")


def files_of(part: str, path: Path) -> list[Path]:
    """What a path that a user gives for this part stands for. Only an Orbax checkpoint stays a folder."""
    if not path.exists():
        raise InvalidOption(f"{path} does not exist.")
    if part == "weights" and path.is_dir():
        return _checkpoint_in(path)
    if part == "tokenizer" and path.is_dir():
        if not (path / TOKENIZER_FILES[0]).is_file():
            raise InvalidTokenizer(f"{path} holds no tokenizer.json. {WRITE_A_TOKENIZER}")
        return [path / name for name in TOKENIZER_FILES if (path / name).is_file()]
    if not path.is_file():
        raise InvalidOption(f"{path} is not a regular file.")
    return _shards_of(path) if part == "weights" and path.name.endswith(_INDEX) else [path]


def check_tokenizer(names: Sequence[str], format_name: str) -> None:
    """Its files are told apart by their published names."""
    if names and format_name != "litertlm":
        raise InvalidOption("`tokenizer` has no effect without format=litertlm.")
    if odd := [repr(name) for name in names if name not in TOKENIZER_FILES or names.count(name) > 1]:
        raise InvalidTokenizer(
            f"The tokenizer has the files {listed(odd)}. Send each once, by its name: {listed(TOKENIZER_FILES)}."
        )
    if format_name == "litertlm" and TOKENIZER_FILES[0] not in names:
        raise InvalidTokenizer(
            "format=litertlm needs `tokenizer`: the model's Hugging Face folder, or its tokenizer.json and the JSON "
            f"files beside that. {WRITE_A_TOKENIZER}"
        )


def published_checkpoint(files: Iterable[P]) -> list[P]:
    """Among a Hugging Face folder's files, which may hold the weights in several formats, those of one."""
    files = sorted(files)
    for suffix in _CHECKPOINTS[:2]:
        if found := [x for x in files if x.suffix == suffix and x.name.startswith(("model", "flax_model"))]:
            return found
    return []


def orbax_folder(marks: Sequence[P], where: object) -> P:
    """The one folder that has a `_METADATA`. A `CheckpointManager` keeps one for each step and item."""
    if marks[1:]:
        names = listed([str(each.parent) for each in sorted(marks)])
        raise InvalidWeights(f"{where} holds several Orbax checkpoints: {names}. Give one of them.")
    return marks[0].parent


def _checkpoint_in(folder: Path) -> list[Path]:
    files = sorted(x for x in folder.iterdir() if x.is_file())
    for suffix in _CHECKPOINTS:
        if indexes := [x for x in files if x.name.endswith(suffix + _INDEX)]:
            return [shard for index in indexes for shard in _shards_of(index)]
        if found := [x for x in files if x.suffix == suffix]:
            return published_checkpoint(found) or found
    if marks := [mark for depth in range(3) for mark in folder.glob("*/" * depth + ORBAX_METADATA)]:
        return [orbax_folder(marks, folder)]
    raise InvalidWeights(
        f"{folder} holds no .safetensors, .msgpack or .npz, and no Orbax checkpoint. Pickles, such as "
        "pytorch_model.bin, are never loaded."
    )


def _shards_of(index: Path) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InvalidWeights(f"{index} is not an index of shards: it has no `weight_map` of file names.") from None
    beside = {x.name for x in index.parent.iterdir() if x.is_file()}
    if missing := [str(name) for name in names if name not in beside]:
        raise InvalidWeights(f"{index} lists shards that are not beside it: {listed(missing)}. Download those too.")
    return [index.with_name(name) for name in names]
