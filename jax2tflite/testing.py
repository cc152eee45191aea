"""For the tests of a project whose models must keep converting."""

from typing import Any

from jax2tflite.api import Model, ParityError, convert
from jax2tflite.api.sources import Source
from jax2tflite.schemas.problem import Unsupported


def assert_converts(source: Source, /, *example_args: Any, **options: Any) -> Model:
    """Takes what `convert` does, and fails unless the model converts and passes its parity check."""
    __tracebackhide__ = True
    try:
        model = convert(source, *example_args, **options)
    except (ParityError, Unsupported) as refusal:
        raise AssertionError(str(refusal)) from None
    if model.report.verdict != "pass":
        raise AssertionError(str(model.report))
    return model
