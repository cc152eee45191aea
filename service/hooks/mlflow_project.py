"""The files that a jax2tflite.toml names in a model version.

Paths are only ever looked up in the version's own listing, so none can reach another file of the server.
"""

import contextlib
import fnmatch
import glob
import posixpath
from collections import defaultdict
from pathlib import PurePosixPath

from jax2tflite.files.folders import TOKENIZER_FILES, WRITE_A_TOKENIZER
from jax2tflite.files.project import MOST_BYTES, Project, refuse_stray_checkpoint
from jax2tflite.files.tasks import option_in
from jax2tflite.schemas.problem import InvalidOption, InvalidTokenizer, InvalidWeights
from jax2tflite.schemas.project import Variant
from jax2tflite.schemas.task import METADATA_PARTS, PARTS
from jax2tflite.service.hooks.mlflow_files import WEIGHTS_TAG, Inputs, VersionFiles

_MOST_VARIANTS = 100
_RECIPE_BYTES = 4 << 20  # The option takes up to 2 ** 20 characters.
_TOP = PurePosixPath()


class VersionProject:
    def __init__(self, files: VersionFiles, path: PurePosixPath) -> None:
        self._files, self._root = files, path.parent
        self._project = Project(files.read(path, MOST_BYTES), str(path))
        self.variants = self._project.variants
        if len(self.variants) > _MOST_VARIANTS:
            raise InvalidOption(f"{path} has more than {_MOST_VARIANTS} variants. Split it among several models.")
        self._children: dict[PurePosixPath, set[PurePosixPath]] = defaultdict(set)
        for file in files.paths:
            for each in (file, *file.parents[:-1]):
                self._children[each.parent].add(each)

    def inputs(self, variant: Variant, weights: str | None) -> Inputs:
        """`weights` is the version's tag, if it has one. It applies where the project file names no weights."""
        inputs: Inputs = []
        for part in filter(variant.files.__contains__, PARTS["convert"]):
            with self._project.blaming(variant.keys[part]):
                paths = [path for pattern in variant.files[part] for path in self._existing(pattern, part)]
                found = [file for path in paths for file in self._files_of(part, path, variant, inputs)]
                inputs += [(part, file) for file in dict.fromkeys(found)]
        if "weights" in variant.files:
            return inputs
        if weights is not None:
            return inputs + [("weights", path) for path in self._files.tagged_checkpoint(weights)]
        with self._project.blaming(variant.table):
            self._check_no_stray_checkpoint({path.parent for part, path in inputs if part == "artifact"})
        return inputs

    def recipe(self, variant: Variant) -> dict[str, str]:
        """The option `quantize_recipe`, if the variant takes it from a file."""
        if not variant.recipe_file:
            return {}
        with self._project.blaming(variant.keys["quantize_recipe"]):
            path = self._file(self._inside(variant.recipe_file))
            return {"quantize_recipe": option_in(self._files.read(path, _RECIPE_BYTES), str(path))}

    def _inside(self, text: str) -> PurePosixPath:
        path = PurePosixPath(posixpath.normpath(self._root / text))
        if path.is_absolute() or ".." in path.parts:
            raise InvalidOption(f"{text} is outside the model version. Log the file with it, and give a relative path.")
        return path

    def _matches(self, pattern: str) -> list[PurePosixPath]:
        """As `glob` finds them on a disk, where a wildcard matches no hidden name."""
        if (path := self._inside(pattern)) == _TOP or path in self._children.get(path.parent, ()):
            return [path]
        found = {_TOP}
        for step in PurePosixPath(posixpath.normpath(posixpath.join(glob.escape(str(self._root)), pattern))).parts:
            if step == "**":
                level = found
                while level := self._named(level, "*") - found:
                    found = found | level
            else:
                found = self._named(found, step)
        return sorted(found)

    def _named(self, folders: set[PurePosixPath], pattern: str) -> set[PurePosixPath]:
        children = (child for folder in folders for child in self._children.get(folder, ()))
        shown = (child for child in children if pattern.startswith(".") or not child.name.startswith("."))
        return {child for child in shown if fnmatch.fnmatchcase(child.name, pattern)}

    def _existing(self, pattern: str, part: str) -> list[PurePosixPath]:
        if found := self._matches(pattern):
            return found
        alias = ", or set the tag jax2tflite.baseline to an alias or to `none`" if part == "baseline" else ""
        raise InvalidOption(
            f"The version has no {self._inside(pattern)}. Log it before you register the version{alias}."
        )

    def _file(self, path: PurePosixPath) -> PurePosixPath:
        if path in self._children or path not in self._children.get(path.parent, ()):
            raise InvalidOption(f"The version has no file {path}. Log it before you register the version.")
        return path

    def _files_of(self, part: str, path: PurePosixPath, variant: Variant, earlier: Inputs) -> list[PurePosixPath]:
        if part == "weights":
            samples = [file for each, file in earlier if each == "samples"]
            if found := self._files.checkpoint_at(path, samples, "give the checkpoint's own files as `weights`"):
                return found
            raise InvalidWeights(f"{path} holds no checkpoint. Give its file, here or in the tag {WEIGHTS_TAG}.")
        if path not in self._children:
            return [path]
        if part in METADATA_PARTS:
            if found := self._files.within([path]).for_metadata(part):
                return found
            raise InvalidOption(f"No file in {path} is named as one for `{part}`. Give the file itself.")
        if part != "tokenizer":
            return [self._file(path / variant.filename if part == "baseline" else path)]
        if found := self._files.tokenizer_in([path]):
            return found
        raise InvalidTokenizer(f"{path} holds no {TOKENIZER_FILES[0]}. {WRITE_A_TOKENIZER}")

    def _check_no_stray_checkpoint(self, folders: set[PurePosixPath]) -> None:
        named: set[PurePosixPath] = set()
        for pattern in {pattern for variant in self.variants for each in variant.files.values() for pattern in each}:
            with contextlib.suppress(InvalidOption):  # It fails the variant that has it.
                named.update(self._matches(pattern))
        beside = sorted({path for folder in folders - named for path in self._children[folder]} - named)
        refuse_stray_checkpoint(beside, self._children.__contains__, self._files.paths.__contains__)
