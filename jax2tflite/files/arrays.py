"""Reads and writes NumPy's .npz and .npy files."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias

import ml_dtypes
import numpy as np

from jax2tflite.files.roles import is_macos_metadata
from jax2tflite.schemas import InvalidSamples, LimitExceeded, Limits

Array: TypeAlias = np.ndarray[Any, Any]

_UNREADABLE = (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError, NotImplementedError)


def write_npz(arrays: Mapping[str, Array], file: Path | IO[bytes]) -> None:
    """Not `np.savez`, whose own parameters would clash with an array that is named `file`."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def with_bfloat16(array: Array) -> Array:
    """NumPy saves bfloat16 as two anonymous bytes, which no other type of JAX's is."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == "V2" else array


def read_sample_file(path: Path, name: str, room: int, limits: Limits) -> dict[str, Array]:
    """`room` is what is left of the samples' limit. An .npy is read as an .npz of one array, given by position."""

    def check_size(size: int) -> None:
        if size > room:
            raise LimitExceeded(
                f"The samples unpack to more than the limit of {limits.samples_bytes} bytes. Send fewer or smaller."
            )

    try:
        with path.open("rb") as file:
            if file.peek().startswith(np.lib.format.MAGIC_PREFIX):
                check_size(path.stat().st_size)
                return {"arr_0": _array(file)}
            with zipfile.ZipFile(file) as archive:
                check_size(sum(member.file_size for member in archive.infolist()))
                keys = [key for key in archive.namelist() if not is_macos_metadata(Path(key))]
                return {key.removesuffix(".npy"): _array(archive.open(key)) for key in keys}
    except _UNREADABLE as error:
        raise InvalidSamples(
            f"{name.capitalize()} is not a readable .npz or .npy of plain arrays ({error}). Save it with "
            "`np.savez(file, name=array, ...)`, one array for each pytree leaf. Pickled objects are never loaded."
        ) from None


def _array(file: IO[bytes]) -> Array:
    try:
        with file:
            return with_bfloat16(np.lib.format.read_array(file, allow_pickle=False))
    except MemoryError:
        raise ValueError("one claims a shape that does not fit in memory") from None
