"""What each format and each target declares about options, in the declaration.toml in its folder.

A declaration is data, so a process can validate options without loading the compiler.
"""

import tomllib
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel

FormatName = Literal["tflite", "saved_model", "graph_def", "tfjs", "onnx", "c_header", "litertlm"]
TargetName = Literal["portable", "litert", "gpu", "micro", "ethos_u", "web"]


class Declaration(BaseModel, frozen=True, extra="forbid"):
    options: list[str] = []
    """Options that have an effect only with the formats or targets that list them."""
    accepts: dict[str, list[str]] = {}
    """For each option that it restricts, the values that it accepts."""
    restriction: str = ""
    """Why it accepts only those, as the predicate of a sentence."""


class FormatDeclaration(Declaration, frozen=True):
    extension: str
    media_type: str = "application/octet-stream"
    uses_tflite_kernels: bool = True
    backend: str | None = None
    """The back end that it always has, whatever the option says."""
    finite_inputs: bool = False
    """Whether its float inputs can never be NaN or infinite."""
    takes_tokenizer: bool = False


class TargetDeclaration(Declaration, frozen=True):
    keeps_nan: bool = False
    """Whether its models match JAX on NaN and infinity without `numerics=strict`."""
    has_fast_floats: bool = True
    """Whether a float op costs it less than one in int16."""
    needs_gpu: bool = False
    """Whether its models are for a GPU, to which its parity check then needs access."""
    languages: list[str] = []
    """The languages whose runtimes suit its models, and for which the report has code. The first is shown first."""


def _read(folder: str, name: str) -> dict[str, Any]:
    path = Path(__file__).parents[1] / "emitter" / folder / name / "declaration.toml"
    return tomllib.loads(path.read_text("utf-8"))


FORMATS = {name: FormatDeclaration(**_read("formats", name)) for name in get_args(FormatName)}
TARGETS = {name: TargetDeclaration(**_read("targets", name)) for name in get_args(TargetName)}
