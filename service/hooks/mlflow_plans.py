"""What to make of a model version: each variant's options, input files and baseline."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from jax2tflite.schemas.job import UNFINISHED
from jax2tflite.schemas.options import BASELINE_OPTIONS, Options
from jax2tflite.schemas.problem import Busy, InvalidOption, listed
from jax2tflite.schemas.project import Variant
from jax2tflite.schemas.task import Input
from jax2tflite.service.hooks.mlflow_client import Mlflow
from jax2tflite.service.hooks.mlflow_files import VersionFiles
from jax2tflite.service.hooks.mlflow_project import VersionProject
from jax2tflite.service.hooks.mlflow_results import RESULT_TAG, RETRY_TAG, TAG, WHOLE, result_in
from jax2tflite.service.settings import Settings

_NONE = "none"
_OR_NONE = f"or give this version the tag {TAG}baseline={_NONE}. Then set its tag {RETRY_TAG}"


@dataclasses.dataclass(frozen=True)
class Plan:
    options: Options
    inputs: list[Input]
    filename: str | None
    """The model's, if a project file names it."""
    baseline: str | None
    """For a person: the version that it is compared with, or why there is none."""


class Planner:
    def __init__(self, settings: Settings, mlflow: Mlflow, files: VersionFiles) -> None:
        self._settings, self._mlflow, self._files = settings, mlflow, files
        model_tags, self._aliases = mlflow.registered_model()
        self._defaults, self._own = _given_in(model_tags), _given_in(mlflow.tags())
        self._weights, self._alias = self._take("weights"), self._take("baseline")
        self._check_defaults()
        path = files.project_file()
        self._project = VersionProject(files, path) if path else None
        self._variants = {variant.name: variant for variant in self._project.variants} if self._project else {}
        self.variants = list(self._variants) or [WHOLE]

    def plan(self, name: str) -> Plan:
        """Download a variant's inputs."""
        variant, given = self._variants.get(name), self._options(name)
        baseline, note = None, None
        if self._alias and BASELINE_OPTIONS[0] not in Options.inapplicable_with(given):
            baseline, note = self._baseline(name)
        if self._alias and not baseline:
            given = {option: value for option, value in given.items() if option not in BASELINE_OPTIONS}
        if self._project and variant:
            if variant.recipe_file and "quantize_recipe" in given and "quantize_recipe" not in self._own:
                given |= self._project.recipe(variant)
            options = self._settings.options(given)
            paths = self._project.inputs(variant.without_baseline() if self._alias else variant, self._weights)
        else:
            options = self._settings.options(given)
            paths = self._files.inputs(options, self._weights)
        inputs = [self._files.download(part, path) for part, path in paths]
        if baseline:
            inputs.append(self._files.download_baseline(baseline))
        return Plan(options, inputs, variant.filename if variant else None, note)

    def _take(self, name: str) -> str | None:
        """The value of a tag that is not an option."""
        return self._own.pop(name, self._defaults.pop(name, "")).strip() or None

    def _check_defaults(self) -> None:
        """Combinations are judged later, with the version's own options."""
        mistakes = Options.mistakes({name: value for name, value in self._defaults.items() if value})
        if wrong := [f"The registered model's tag {TAG}{name}: {message}" for name, message in mistakes if name]:
            raise InvalidOption(" ".join(wrong))

    def _merged(self, variant: Variant | None) -> dict[str, Any]:
        """The version's tags override the project file, and that the registered model's. An empty tag unsets."""
        declared = {**variant.options, **({"quantize_recipe": "{}"} if variant.recipe_file else {})} if variant else {}
        return {name: value for name, value in (self._defaults | declared | self._own).items() if value != ""}

    def _options(self, name: str) -> dict[str, Any]:
        """An option is left out where it has no effect, unless it is the version's own and has none on any variant."""
        given = self._merged(self._variants.get(name))
        left_out = Options.inapplicable_with(given).keys() - self._without_effect
        return {option: value for option, value in given.items() if option not in left_out}

    @cached_property
    def _without_effect(self) -> set[str]:
        merged = (self._merged(self._variants.get(name)) for name in self.variants)
        return set(self._own).intersection(*map(Options.inapplicable_with, merged))

    def _baseline(self, variant: str) -> tuple[str | None, str]:
        """The URI of the model to compare with, if there is one, and a note on it."""
        assert self._alias
        if self._alias.lower() == _NONE:
            return None, f"{_NONE}, as the tag {TAG}baseline says"
        alias = self._alias.removeprefix("@")
        if not self._aliases:
            return None, f"{_NONE}, since no version is @{alias} yet"
        if not (version := self._aliases.get(alias)):
            raise InvalidOption(
                f"The tag {TAG}baseline is {self._alias}, and the model's only aliases are "
                f"{listed(sorted(self._aliases))}. Correct the tag, {_OR_NONE}."
            )
        if version == self._mlflow.version:
            return None, f"{_NONE}, since this version is @{alias} itself"
        tags, named = self._mlflow.tags(version), f"version {version} (@{alias})"
        whole, result = result_in(tags), result_in(tags, variant)
        if result.get("status") in UNFINISHED or (not result and whole.get("status") in UNFINISHED):
            raise Busy(f"The baseline, {named}, is still being converted.")
        if "model_uri" in result:
            return result["model_uri"], named
        if variant != WHOLE and not result and "variants" in whole:
            return None, f"{_NONE}, since {named} has no variant {variant}"
        raise InvalidOption(
            f"The baseline, {named}, has no converted model{f' {variant}' if variant else ''}. "
            f"Convert that version by setting its tag {RETRY_TAG}, {_OR_NONE}."
        )


def _given_in(tags: Mapping[str, str]) -> dict[str, str]:
    ours = (key for key in tags if key.startswith(TAG) and not key.startswith(RESULT_TAG) and key != RETRY_TAG)
    return {key.removeprefix(TAG): tags[key] for key in ours}
