"""The files of a model version that a conversion takes. `roles` classifies them."""

import io
import tempfile
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import IO, Any

from jax2tflite.files import roles
from jax2tflite.files.folders import TOKENIZER_MODELS, tokenizer_among
from jax2tflite.schemas.declarations import FORMATS
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import InvalidArtifact, InvalidWeights, TooLarge, listed
from jax2tflite.schemas.project import PROJECT_FILE
from jax2tflite.schemas.task import Input
from jax2tflite.service.hooks.mlflow_client import Mlflow
from jax2tflite.service.input_writer import InputWriter

WEIGHTS_TAG, _NONE = "jax2tflite.weights", "none"
_REMEDY = f"give the version the tag {WEIGHTS_TAG}, set to the checkpoint's path in it, or to `{_NONE}`"

Inputs = list[tuple[str, PurePosixPath]]
"""Each input file's part in a task, and its path in the version."""


class VersionFiles:
    def __init__(self, mlflow: Mlflow, writer: InputWriter, scratch: Path) -> None:
        self._mlflow, self._writer, self._scratch = mlflow, writer, scratch
        self._stored, self._is_one_file = mlflow.files()
        self._downloaded: dict[tuple[str, PurePosixPath], Input] = {}
        self._artifacts = _artifacts_in(self._listing(self._stored))
        self._projects = self._project_files()
        self.is_ours = bool(self._artifacts or self._projects)
        """Whether the version holds anything to convert."""
        if self._is_one_file and self.is_ours:
            self._stored = mlflow.files_beside(*self._stored.values())
            self._projects = self._project_files()
        self._all = self._listing(self._stored)
        self.paths = frozenset(self._all.paths)
        self._folders = sorted({path.parent for path in self._artifacts})

    def project_file(self) -> PurePosixPath | None:
        if self._projects and self._is_one_file:
            raise InvalidArtifact(
                f"The version's source is one file, in a folder that has a {PROJECT_FILE}. The files that a project "
                "names must be part of the version, so register the folder."
            )
        if self._projects[1:]:
            raise InvalidArtifact(f"The version has {listed(list(map(str, self._projects)))}. Keep one project file.")
        return next(iter(self._projects), None)

    def inputs(self, options: Options, weights: str | None) -> Inputs:
        """For a version without a project file. `weights` is the version's tag, if it has one."""
        beside = self.within(self._folders)
        # Only a source of one file has artifacts beside it that are not part of the version.
        others = [str(path) for path in _artifacts_in(beside) if path not in self._artifacts]
        if weights is not None:
            checkpoint = self.tagged_checkpoint(weights)
        elif not (checkpoint := beside.checkpoint(_REMEDY)) and not self._is_one_file:
            checkpoint = self._all.checkpoint(_REMEDY)
        elif checkpoint and others:
            raise InvalidWeights(
                f"The version's source is one file, and the checkpoint {checkpoint[0]} beside it may be that of "
                f"{listed(others)}. Register a folder for each model, or {_REMEDY}."
            )
        samples, tokenizer = [path for path in beside.having("samples") if path not in checkpoint], []
        if FORMATS[options.format].takes_tokenizer:
            samples += [x for x in beside.paths if x.suffix.lower() == ".txt" and roles.is_named_as_samples(x)]
            tokenizer = self.tokenizer_in([*self._folders, *(folder / "tokenizer" for folder in self._folders)])
        parts = {"artifact": self._artifacts, "samples": [] if others else samples, "weights": checkpoint}
        parts["tokenizer"] = tokenizer
        parts |= {part: beside.for_metadata(part) for part in roles.metadata_parts_of(options.task)}
        return [(part, path) for part, paths in parts.items() for path in paths]

    def tagged_checkpoint(self, tag: str) -> list[PurePosixPath]:
        if tag == _NONE:
            return []
        path = PurePosixPath(tag)
        below = (x for x in self._stored if path in x.parents)
        if found := self.checkpoint_at(path, (), _REMEDY) or self._listing(below).checkpoint(_REMEDY):
            return found
        raise InvalidWeights(f"The tag {WEIGHTS_TAG} is {path}, and the version has no checkpoint there. Correct it.")

    def checkpoint_at(
        self, path: PurePosixPath, samples: Collection[PurePosixPath], remedy: str
    ) -> list[PurePosixPath]:
        """The checkpoint that a file, an index or a folder stands for. `samples` are never taken for weights."""
        if path in self._stored:
            return self._all.shards_of(path) if roles.is_index(path) else [path]
        return self._listing(x for x in self.within([path]).paths if x not in samples).checkpoint(remedy)

    def tokenizer_in(self, folders: list[PurePosixPath]) -> list[PurePosixPath]:
        """The files of the tokenizer in the first of these folders that has one."""
        folder = next((x for x in folders if any(x / name in self._stored for name in TOKENIZER_MODELS)), None)
        if folder is None:
            return []
        return [folder / name for name in tokenizer_among(lambda name: folder / name in self._stored)]

    def read(self, path: PurePosixPath, most_bytes: int) -> bytes:
        content = bytearray()
        for chunk in self._mlflow.download(self._stored[path]):
            content += chunk
            if len(content) > most_bytes:
                raise TooLarge(f"{path} is over the limit of {most_bytes:,} bytes. Shorten it.")
        return bytes(content)

    def download(self, part: str, path: PurePosixPath) -> Input:
        """Download one of the inputs, unless an earlier variant took it too."""
        if (part, path) not in self._downloaded:
            file = self._writer.begin(part, path.name)
            if path in self._stored:
                _Writer(self._writer).writelines(self._mlflow.download(self._stored[path]))
            else:
                self._write_zip(path)
            self._downloaded[part, path] = file
        return self._downloaded[part, path]

    def download_baseline(self, uri: str) -> Input:
        path = self._mlflow.path_of(uri)
        file = self._writer.begin("baseline", path.name)
        _Writer(self._writer).writelines(self._mlflow.download(path))
        return file

    def _write_zip(self, folder: PurePosixPath) -> None:
        """A job takes an Orbax folder as a zip."""
        with zipfile.ZipFile(_Writer(self._writer), "w") as archive:
            for file in (file for file in self._all.paths if folder in file.parents):
                # With no time in it, the same checkpoint gives the same zip, and so the cached result.
                with archive.open(zipfile.ZipInfo(str(file.relative_to(folder))), "w", force_zip64=True) as member:
                    member.writelines(self._mlflow.download(self._stored[file]))

    def _project_files(self) -> list[PurePosixPath]:
        """Those beside an artifact or above one. Any other is likely part of a copy of the source code."""
        folders = {PurePosixPath(), *(folder for path in self._artifacts for folder in path.parents)}
        return sorted(folder / PROJECT_FILE for folder in folders if folder / PROJECT_FILE in self._stored)

    def within(self, folders: list[PurePosixPath]) -> roles.Listing:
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


def _artifacts_in(listing: roles.Listing) -> list[PurePosixPath]:
    return [path for path in listing.paths if roles.role_of(path, list) == "artifact"]


class _Writer(io.RawIOBase):
    """Adapts the current input file to the interface that `zipfile` needs."""

    def __init__(self, writer: InputWriter) -> None:
        self._writer = writer

    def write(self, chunk: Any) -> int:
        self._writer.write(chunk)
        return len(chunk)
