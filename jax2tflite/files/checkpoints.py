"""Reads checkpoints as they are published: .safetensors, .npz, Flax's .msgpack and Orbax's folders."""

import codecs
import contextlib
import json
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import ml_dtypes
import msgpack
import numpy as np
import safetensors

from jax2tflite.files.arrays import Array, with_bfloat16
from jax2tflite.files.folders import checkpoint_among
from jax2tflite.files.roles import ORBAX_METADATA, holds_only_arrays, members_of
from jax2tflite.files.scratch import scratch_folder
from jax2tflite.schemas import InvalidWeights, listed
from jax2tflite.schemas.problem import concerning

Arrays = dict[str, Array]

_SAFETENSORS_TYPES = {
    **{f"{kind.upper()}{8 * size}": f"{kind}{size}" for kind in "iuf" for size in (1, 2, 4, 8)},
    "BOOL": np.bool_,
    "C64": np.complex64,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}
_FLAX_ARRAYS = (1, 3)
"""The codes of Flax's extension types for an array and for a NumPy scalar."""
_MSGPACK_MAPS = (*range(0x81, 0x90), 0xDE, 0xDF)
_MOST_UNPACKED = 8
"""How many times its own size a zip of weights, which hardly compress, may unpack to."""
_UNREADABLE = (safetensors.SafetensorError, zipfile.BadZipFile, msgpack.UnpackException, RecursionError)


def read_shards(paths: Sequence[Path]) -> tuple[Arrays, dict[str, Path]]:
    """For each key, its array and its file."""
    arrays, files = Arrays(), dict[str, Path]()
    for path in paths:
        with concerning(path):
            own = read_checkpoint(path)
        if repeated := [key for key in own if key in arrays]:
            raise InvalidWeights(
                f"Several files of weights hold {listed(repeated)}: {files[repeated[0]].name} and {path.name}. "
                "Send those of one checkpoint."
            )
        arrays |= own
        files |= dict.fromkeys(own, path)
    if paths and not arrays:
        raise InvalidWeights("The weights hold no arrays. With an index, send each of its shards as `weights` too.")
    return arrays, files


def read_checkpoint(path: Path) -> Arrays:
    """Reads one file or Orbax folder, detecting its format by content. A .safetensors' arrays are mapped."""
    try:
        return _READERS[format_of(path)](path)
    except (*_UNREADABLE, ValueError, KeyError, AttributeError, TypeError) as error:
        raise InvalidWeights(
            f"The weights are not a readable .safetensors, .npz, Flax .msgpack or Orbax checkpoint of plain arrays "
            f"({str(error).partition(' [')[0][:200]}). Save one array for each pytree leaf, named by its path. "
            "Pickles are never loaded, and a Git LFS pointer needs `git lfs pull`."
        ) from None


def format_of(path: Path) -> Literal["safetensors", "npz", "msgpack", "orbax", "zip", "index"]:
    if path.is_dir():
        return "orbax"
    with path.open("rb") as file:
        start = file.read(9)
    if start[4:] == b"\0\0\0\0{" or not start:
        return "safetensors"
    if start.startswith(b"PK"):
        return "npz" if holds_only_arrays(members_of(path.open("rb"))) else "zip"
    if start.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", codecs.BOM_UTF16_LE + b"{")):
        return "index"
    return "msgpack" if start[0] in _MSGPACK_MAPS else "safetensors"


def _safetensors(path: Path) -> Arrays:
    with safetensors.safe_open(path, "numpy"):  # checks the header against the file
        data = np.asarray(np.memmap(path, mode="r"))
    start = 8 + int(data[:8].view("<u8")[0])
    entries = json.loads(data[8:start].tobytes())
    entries.pop("__metadata__", None)
    return {
        key: data[start:][slice(*entry["data_offsets"])]
        .view(_SAFETENSORS_TYPES[entry["dtype"]])
        .reshape(entry["shape"])
        for key, entry in entries.items()
    }


def _index(path: Path) -> Arrays:
    """An index holds no arrays, and each shard lists its own."""
    if "weight_map" not in json.loads(path.read_text("utf-8-sig")):
        raise ValueError("a JSON file that is no index of shards")
    return {}


def _npz(path: Path) -> Arrays:
    with np.load(path, allow_pickle=False) as archive:
        # Not what macOS adds to a zip.
        return {key: with_bfloat16(x) for key, x in archive.items() if isinstance(x, np.ndarray)}


def _msgpack(path: Path) -> Arrays:
    def extension(code: int, data: bytes) -> Array | None:
        if code not in _FLAX_ARRAYS:
            return None
        shape, name, content = msgpack.unpackb(data)
        return np.frombuffer(content, getattr(ml_dtypes, name, name)).reshape(shape)

    def leaves(tree: Any, steps: tuple[str, ...]) -> Iterator[tuple[str, Array]]:
        if not isinstance(tree, dict):
            yield from [("/".join(steps), np.asarray(tree))] if isinstance(tree, np.ndarray | int | float) else []
        elif "__msgpack_chunked_array__" in tree:  # Flax cuts up an array of over 1 GB
            yield "/".join(steps), np.concatenate([*tree["chunks"].values()]).reshape([*tree["shape"].values()])
        else:
            yield from (leaf for key, child in tree.items() for leaf in leaves(child, (*steps, str(key))))

    return dict(leaves(msgpack.unpackb(np.memmap(path, mode="r").data, ext_hook=extension, strict_map_key=False), ()))


def _orbax(folder: Path) -> Arrays:
    """Each leaf is a Zarr array, in a folder of its own or in one OCDBT store."""
    import tensorstore  # it takes a while to load

    metadata, arrays = json.loads((folder / ORBAX_METADATA).read_bytes()), {}
    files = {"driver": "file", "path": f"{folder.absolute()}/"}
    is_packed = metadata.get("use_ocdbt", (folder / "manifest.ocdbt").exists())
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": files} if is_packed else files).result()
    for leaf in metadata["tree_metadata"].values():
        steps, value = [str(step["key"]) for step in leaf["key_metadata"]], leaf["value_metadata"]
        if not value["skip_deserialize"] and value["value_type"] != "string":
            driver = {"driver": "zarr3" if metadata.get("use_zarr3") else "zarr"}
            array = tensorstore.open(driver, kvstore=store / f"{'.'.join(steps)}/", read=True).result()
            arrays["/".join(steps)] = array.read().result()
    return arrays


def _zip(path: Path) -> Arrays:
    with unzipped(path) as files:  # a mapped file's arrays outlive its folder
        return read_shards(files)[0]


@contextlib.contextmanager
def unzipped(path: Path) -> Iterator[list[Path]]:
    """The files of the checkpoint in a zip, in a temporary folder."""
    with zipfile.ZipFile(path) as archive, scratch_folder() as folder:
        if sum(member.file_size for member in archive.infolist()) > _MOST_UNPACKED * path.stat().st_size + (1 << 26):
            raise ValueError(f"the zip unpacks to over {_MOST_UNPACKED} times its size")
        archive.extractall(folder)
        files = checkpoint_among(folder.rglob("*"), folder, "The zip")
        if "zip" in map(format_of, files):
            raise ValueError("the zip holds another zip")
        yield files


_READERS = {
    "safetensors": _safetensors, "npz": _npz, "msgpack": _msgpack, "orbax": _orbax, "zip": _zip, "index": _index,
}  # fmt: skip
