"""A jax2tflite.toml: the models of a project, and the variants to make of each. `files/project.py` reads one."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from jax2tflite.schemas.options import BASELINE_OPTIONS, Options

PROJECT_FILE = "jax2tflite.toml"

Key = tuple[str, ...]
"""A key of the file, after the names of the tables that hold it."""
Name = Annotated[str, Field(pattern=r"^\w[\w.-]{0,99}$")]
PathText = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Paths = Annotated[list[PathText], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)]


class Table(BaseModel):
    """Every other key is an option. A table passes its keys on to the tables inside it, which may override them."""

    model_config = ConfigDict(extra="allow", strict=True)

    artifacts: Paths | None = Field(None, min_length=1)
    weights: Paths | None = None
    samples: Paths | None = None
    tokenizer: Paths | None = None
    class_names: Paths | None = None
    vocabulary: Paths | None = None
    baseline: PathText | None = Field(None, description="The last release's file, or a folder that holds it.")


class VariantTable(Table):
    output: PathText | None = Field(None, description="Where the model goes, if not into the build's folder.")


class ModelTable(VariantTable):
    variants: dict[Name, VariantTable] = {}


class ProjectTable(Table):
    models: dict[Name, ModelTable] = Field(min_length=1)


@dataclasses.dataclass(frozen=True)
class Variant:
    """One file to make, with all that it inherits. Its paths are relative to the project file's folder."""

    name: str
    """`MODEL/VARIANT`, or `MODEL` for a model that lists no variants."""
    filename: str
    """Such as `sentiment-android.tflite`."""
    output: str | None
    files: Mapping[str, list[str]]
    """Paths and glob patterns, by their part in a task. A part that the file does not mention is absent."""
    recipe_file: str | None
    """The file that holds the value of `quantize_recipe`."""
    options: Mapping[str, Any]
    """The options that the file sets, as `Options.parse` takes them."""
    keys: Mapping[str, Key]
    """Where each of those parts and options, and `output`, is set."""
    table: Key

    @property
    def stem(self) -> str:
        return self.name.replace("/", "-")

    @property
    def takes_baseline(self) -> bool:
        """Whether its format holds a .tflite to compare."""
        return BASELINE_OPTIONS[0] not in Options.inapplicable_with(dict(self.options))

    def without_baseline(self) -> Variant:
        """For a first release: with no baseline, and none of the budgets that need one."""
        files = {part: paths for part, paths in self.files.items() if part != "baseline"}
        options = {name: value for name, value in self.options.items() if name not in BASELINE_OPTIONS}
        return dataclasses.replace(self, files=files, options=options)
