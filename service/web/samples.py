"""Finds samples that cannot fit an artifact, from the arrays' names and shapes alone, before anything is uploaded.

It reports only certain misfits. The conversion has the full rule, which also needs the weights and the arrays' values.
"""

import re
from collections.abc import Mapping, Sequence

from jax2tflite.schemas.inspection import Tensor
from jax2tflite.schemas.problem import listed
from jax2tflite.schemas.signature import RENAMED_INPUTS

Shapes = Mapping[str, Sequence[int]]


def misfit(arrays: Shapes, signatures: Sequence[Sequence[Tensor]], has_weights: bool) -> str:
    """Why the arrays fit the inputs of no signature, or an empty string."""
    reasons = [_misfit(arrays, inputs, has_weights) for inputs in signatures]
    return reasons[0] if reasons and all(reasons) else ""


def _misfit(arrays: Shapes, inputs: Sequence[Tensor], has_weights: bool) -> str:
    """Weights bind some of the inputs, and then the positions of the others are unknown here."""
    if any(re.fullmatch(r"arr_\d+", x.name) for x in inputs):
        return ""
    keys = {x.name: x for x in inputs} | ({} if has_weights else {f"arr_{i}": x for i, x in enumerate(inputs)})
    given = {key: keys.get(key) or keys.get(RENAMED_INPUTS.get(key, key)) for key in arrays}
    if spare := [key for key, x in given.items() if not (x or re.fullmatch(r"arr_\d+|expected_.*|labels.*", key))]:
        return f"There is no input for {listed(spare, most=5)}. The inputs are {listed([x.name for x in inputs])}."
    if not has_weights and (missing := [x.name for x in inputs if x not in given.values()]):
        return f"It lacks {listed(missing, most=5)}. If those are weights, add their checkpoint."
    for key, x in given.items():
        if x and not _may_fit(arrays[key], x.shape):
            return f"{x.name} has the shape {list(arrays[key])}, and the artifact wants {x.spelled}."
    return ""


def _may_fit(shape: Sequence[int], wanted: Sequence[int | str]) -> bool:
    """Many samples may be stacked along a new first axis, or joined along the first."""
    sizes_agree = (isinstance(want, str) or size == want for size, want in zip(shape[::-1], wanted[:0:-1]))
    return len(shape) - len(wanted) in (0, 1) and all(sizes_agree)
