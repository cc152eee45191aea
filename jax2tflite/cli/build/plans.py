"""Turns a project's variants into tasks and outputs, with the files that their paths stand for on this machine."""

import dataclasses
import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax2tflite.cli.destinations import HTML
from jax2tflite.execution.settings import TaskSettings
from jax2tflite.files.outputs import Output
from jax2tflite.files.project import Project, refuse_stray_checkpoint
from jax2tflite.files.tasks import inputs_at, make_task, read_option
from jax2tflite.schemas.problem import InvalidOption
from jax2tflite.schemas.project import Variant
from jax2tflite.schemas.task import FAILING_INPUTS, MODEL, PARTS, REPORT, Input, Task

_BESIDE_THE_MODEL = {FAILING_INPUTS: ".failing_inputs.npz", REPORT: ".report.json", HTML: ".report.html"}


@dataclasses.dataclass(frozen=True)
class Planner:
    project: Project
    root: Path
    """The project file's folder."""
    folder: Path
    """Where the results go."""
    settings: TaskSettings

    def outputs(self, variant: Variant) -> dict[str, Output]:
        """By result name, in the order in which they are written."""
        paths = {name: self.folder / (variant.stem + suffix) for name, suffix in _BESIDE_THE_MODEL.items()}
        paths[MODEL] = self.root / variant.output if variant.output else self.folder / variant.filename
        return {name: Output(path) for name, path in paths.items()}

    def check_outputs(self, variants: Sequence[Variant], others: Sequence[Path]) -> None:
        """Refuses a model that would replace an input, another variant's file, or one of the `others`."""
        taken = {os.path.realpath(path): "a file of the build itself" for path in others}
        for variant in variants:
            paths = [path for part in variant.files for path in self._named(variant, part)]
            paths += [self.root / variant.recipe_file] if variant.recipe_file else []
            taken |= dict.fromkeys(map(os.path.realpath, paths), f"an input of {variant.name}")
        for variant in variants:
            for output in self.outputs(variant).values():
                if owner := taken.get(str(output.target)):
                    message = f"{output.path} is {owner}, and would be overwritten. Give each a path of its own."
                    raise InvalidOption(self.project.at(variant.keys.get("output", variant.table), message))
                taken[str(output.target)] = f"an output of {variant.name}"

    def task(self, variant: Variant) -> tuple[Task, dict[str, Any]]:
        """The task, and the options that the user set."""
        options, inputs = dict(variant.options), list[Input]()
        for part in filter(variant.files.__contains__, PARTS["convert"]):
            with self.project.blaming(variant.keys.get(part)):
                files = [file for path in self._existing(variant, part) for file in inputs_at(part, path, inputs)]
                inputs += dict.fromkeys(files)
        if variant.recipe_file:
            with self.project.blaming(variant.keys["quantize_recipe"]):
                options["quantize_recipe"] = read_option(self.root / variant.recipe_file)
        with self.project.blaming(variant.table):
            task = make_task("convert", self.settings.options(options), inputs)
            if "weights" not in variant.files:
                self._check_no_stray_checkpoint(task)
        return task, options

    def _matches(self, pattern: str) -> list[Path]:
        if (path := self.root / pattern).exists() or not glob.has_magic(pattern):
            return [path]
        return [self.root / each for each in sorted(glob.glob(pattern, root_dir=self.root, recursive=True))] or [path]

    def _named(self, variant: Variant, part: str) -> list[Path]:
        paths = [path for pattern in variant.files.get(part, ()) for path in self._matches(pattern)]
        return [x / variant.filename if part == "baseline" and x.is_dir() else x for x in paths]

    def _existing(self, variant: Variant, part: str) -> list[Path]:
        paths = self._named(variant, part)
        if part == "baseline" and not paths[0].exists():
            raise InvalidOption(f"{paths[0]} does not exist. For a first release, build with --no-baseline.")
        return paths

    def _check_no_stray_checkpoint(self, task: Task) -> None:
        named = {x.absolute() for each in self.project.variants for part in each.files for x in self._named(each, part)}
        folders = {path.parent for path in task.paths("artifact")}
        beside = [path for folder in folders - named for path in sorted(folder.iterdir()) if path not in named]
        refuse_stray_checkpoint(beside, Path.is_dir, os.path.exists)
