"""The files of a model version that a conversion takes. `roles` classifies them."""

import io
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import IO, Any

from jax2tflite.files import roles
from jax2tflite.files.folders import TOKENIZER_FILES
from jax2tflite.schemas.declarations import FORMATS
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import InvalidWeights
from jax2tflite.service.hooks.mlflow_client import Mlflow
from jax2tflite.service.input_writer import InputWriter

_TAG, _NONE = "jax2tflite.weights", "none"
_REMEDY = f"register the version with the tag {_TAG}, set to the checkpoint's path in it, or to `{_NONE}`"


class VersionFiles:
    def __init__(self, mlflow: Mlflow, writer: InputWriter, scratch: Path) -> None:
        self._mlflow, self._writer, self._scratch = mlflow, writer, scratch
        self._stored = mlflow.files()
        self._all = self._listing(self._stored)
        self.artifacts = [path for path in self._all.paths if roles.role_of(path, list) == "artifact"]
        self._folders = sorted({path.parent for path in self.artifacts})

    def inputs(self, options: Options, weights: str | None) -> list[tuple[str, PurePosixPath]]:
        """Each input file with its part. `weights` is the version's tag, if it has one."""
        beside = self._within(self._folders)
        if weights is None:
            checkpoint = beside.checkpoint(_REMEDY) or self._all.checkpoint(_REMEDY)
        else:
            checkpoint = [] if weights == _NONE else self._checkpoint_at(PurePosixPath(weights))
        samples, tokenizer = [path for path in beside.having("samples") if path not in checkpoint], []
        if FORMATS[options.format].takes_tokenizer:
            samples += [x for x in beside.paths if x.suffix.lower() == ".txt" and roles.is_named_as_samples(x)]
            tokenizer = self._tokenizer()
        parts = {"artifact": self.artifacts, "samples": samples, "weights": checkpoint, "tokenizer": tokenizer}
        parts |= {part: beside.for_metadata(part) for part in roles.metadata_parts_of(options.task)}
        return [(part, path) for part, paths in parts.items() for path in paths]

    def download(self, part: str, path: PurePosixPath) -> None:
        """Download one of the inputs. A job takes an Orbax folder as a zip."""
        self._writer.begin(part, path.name)
        if path in self._stored:
            for chunk in self._mlflow.download(self._stored[path]):
                self._writer.write(chunk)
            return
        with zipfile.ZipFile(_Writer(self._writer), "w") as archive:
            for file in (file for file in self._all.paths if path in file.parents):
                # With no time in it, the same checkpoint gives the same zip, and so the cached result.
                with archive.open(zipfile.ZipInfo(str(file.relative_to(path))), "w", force_zip64=True) as member:
                    member.writelines(self._mlflow.download(self._stored[file]))

    def _checkpoint_at(self, path: PurePosixPath) -> list[PurePosixPath]:
        if path in self._stored:
            return self._all.shards_of(path) if roles.is_index(path) else [path]
        if found := self._listing(x for x in self._stored if path in x.parents).checkpoint(_REMEDY):
            return found
        raise InvalidWeights(f"The tag {_TAG} is {path}, and the version has no checkpoint there. Correct the tag.")

    def _tokenizer(self) -> list[PurePosixPath]:
        """The one beside an artifact, or else in a folder `tokenizer` there."""
        folders = [*self._folders, *(folder / "tokenizer" for folder in self._folders)]
        folders = [folder for folder in folders if folder / TOKENIZER_FILES[0] in self._stored]
        return [folder / name for folder in folders[:1] for name in TOKENIZER_FILES if folder / name in self._stored]

    def _within(self, folders: list[PurePosixPath]) -> roles.Listing:
        """As a folder of weights is read on the command line: its own files, and Orbax checkpoints below it."""
        marks = (x for x in self._stored if x.name == roles.ORBAX_METADATA and not set(folders).isdisjoint(x.parents))
        return self._listing({*(path for path in self._stored if path.parent in folders), *marks})

    def _listing(self, paths: Iterable[PurePosixPath]) -> roles.Listing:
        return roles.Listing(paths, self._open, "The version")

    def _open(self, path: PurePosixPath) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115
        for chunk in self._mlflow.download(self._stored[path]):
            self._writer.check_size(file.tell() + len(chunk))
            file.write(chunk)
        file.seek(0)
        return file


class _Writer(io.RawIOBase):
    """Adapts the current input file to the interface that `zipfile` needs."""

    def __init__(self, writer: InputWriter) -> None:
        self._writer = writer

    def write(self, chunk: Any) -> int:
        self._writer.write(chunk)
        return len(chunk)
