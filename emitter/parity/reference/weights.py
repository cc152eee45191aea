"""Reads a checkpoint for the reference.

No array is decoded by the compiler's readers, so a bug in one of them makes the model differ from the reference.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import msgpack
import numpy as np
import safetensors

from jax2tflite.emitter.ir import Array
from jax2tflite.files.checkpoints import format_of, unzipped

Arrays = Iterator[tuple[str, Array]]

_BYTES_AT_ONCE = 128 << 20
_FLOAT8 = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}


def read(paths: Iterable[Path], keys: Collection[str]) -> Arrays:
    """Each of the `keys` that these files hold, with its array."""
    readers = {"safetensors": _safetensors, "npz": _npz, "msgpack": _msgpack, "orbax": _orbax, "zip": _zip}
    for path in paths:
        yield from readers[format_of(path)](path, keys)


def _safetensors(path: Path, keys: Collection[str]) -> Arrays:
    with safetensors.safe_open(path, "numpy") as tensors:
        types = {key: tensors.get_slice(key).get_dtype() for key in tensors.offset_keys() if key in keys}
    pending = [key for key, dtype in types.items() if dtype not in _FLOAT8]
    while pending:  # the pages that were read count as this process's memory until the file is closed
        with safetensors.safe_open(path, "numpy") as tensors:
            size = 0
            while pending and size < _BYTES_AT_ONCE:
                yield (key := pending.pop(0)), (array := tensors.get_tensor(key))
                size += array.nbytes
    # safetensors makes no NumPy array of float8, and gives those bytes only with the whole file's.
    for key, raw in safetensors.deserialize(path.read_bytes()) if _FLOAT8.keys() & types.values() else ():
        if types.get(key) in _FLOAT8:
            yield key, np.frombuffer(raw["data"], _FLOAT8[raw["dtype"]]).reshape(raw["shape"])


def _npz(path: Path, keys: Collection[str]) -> Arrays:
    with np.load(path, allow_pickle=False) as archive:
        arrays = ((key, archive[key]) for key in archive.files if key in keys)
        yield from ((key, x.view(ml_dtypes.bfloat16) if x.dtype == "V2" else x) for key, x in arrays)


def _msgpack(path: Path, keys: Collection[str]) -> Arrays:
    def decoded(node: Any) -> Array:
        if isinstance(node, dict):  # a large array, in chunks
            shape, chunks = ([node[part][str(i)] for i in range(len(node[part]))] for part in ("shape", "chunks"))
            return np.hstack(list(map(decoded, chunks))).reshape(shape)
        if isinstance(node, msgpack.ExtType):
            shape, dtype, content = msgpack.unpackb(node.data)
            return np.ndarray(shape, dtype, content)  # ml_dtypes registers its types' names with NumPy
        return np.array(node)

    root = msgpack.unpackb(np.memmap(path, mode="r").data, strict_map_key=False)
    pending = [(str(name), child) for name, child in root.items()]
    while pending:
        key, node = pending.pop()
        if key in keys:
            yield key, decoded(node)
        elif isinstance(node, dict):
            pending += [(f"{key}/{name}", child) for name, child in node.items()]


def _orbax(folder: Path, keys: Collection[str]) -> Arrays:
    """Finds the Zarr arrays by listing the store, whereas the compiler follows Orbax's metadata."""
    import tensorstore  # it takes a while to load

    spec = {"driver": "file", "path": f"{folder.absolute()}/"}
    is_ocdbt = (folder / "manifest.ocdbt").exists()
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": spec} if is_ocdbt else spec).result()
    wanted = {key.replace(".", "/"): key for key in keys}
    for name in store.list().result():
        header = re.fullmatch(r"(.+)/(\.zarray|zarr\.json)", name.decode())
        if header and (key := wanted.get(header[1].replace(".", "/"))):
            driver = {"driver": "zarr" if header[2] == ".zarray" else "zarr3"}
            yield key, np.asarray(tensorstore.open(driver, kvstore=store / f"{header[1]}/", read=True).result())


def _zip(path: Path, keys: Collection[str]) -> Arrays:
    with unzipped(path) as files:
        yield from read((file for file in files if format_of(file) != "index"), keys)
