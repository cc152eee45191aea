"""For the tests of a project whose models must keep converting."""

from collections.abc import Callable
from typing import Any, ParamSpec

from jax2tflite.api import GateError, Model, ParityError, convert
from jax2tflite.api.sources import Source
from jax2tflite.schemas.problem import Unsupported

_Parameters = ParamSpec("_Parameters")


def _typed_as(_: Callable[_Parameters, Model]) -> Callable[[Callable[..., Model]], Callable[_Parameters, Model]]:
    """Tells type checkers that the decorated function has this one's parameters."""
    return lambda function: function


@_typed_as(convert)
def assert_converts(source: Source, /, *example_args: Any, **options: Any) -> Model:
    """Takes what `convert` does, and fails unless the model converts and passes its parity check."""
    __tracebackhide__ = True
    try:
        model = convert(source, *example_args, **options)
    except (GateError, ParityError, Unsupported) as refusal:
        raise AssertionError(str(refusal)) from None
    if model.report.verdict != "pass":
        raise AssertionError(str(model.report))
    return model
