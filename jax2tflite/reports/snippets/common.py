"""Helpers for all the languages. Names are the user's, so they appear only as string literals."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable
from typing import NamedTuple

from jax2tflite.schemas.signature import ModelTensor

WHY_FLOAT32 = "The verdict is for float32. The default, float16, is faster: see the report."
EACH_STEP = "Each call goes on from the state that the last one left."
STARTS_AGAIN = "Back to the initial state."
STEPS = 3


class Model(NamedTuple):
    """What a snippet must know of the model, beyond the signature that it calls."""

    file: str
    oldest_runtime: str
    suits_old_runtime: bool
    on_gpu: bool
    cpu_fallback: bool
    keeps_state: bool = False

    def runs_on(self, release: str) -> bool:
        needed, given = ([int(number) for number in each.split(".")] for each in (self.oldest_runtime, release))
        return needed <= given


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def quoted(text: str) -> str:
    """A JavaScript string literal."""
    return json.dumps(text)


def remark(tensor: ModelTensor) -> str:
    """The type, the shape and the role, on one line whatever a dimension or a signature is called."""
    return " ".join(f"{tensor.spelled} {tensor.spelled_role}".split())


def lacking(tensors: Iterable[ModelTensor], types: Collection[str], runtime: str) -> list[str]:
    """A comment on why the runtime cannot pass these tensors. Empty if it can."""
    unfit = [tensor for tensor in tensors if tensor.dtype not in types]
    if not unfit:
        return []
    is_quantized = unfit[0].scale is not None
    remedy = "Convert with quantize_io=float." if is_quantized else "Cast it in the JAX function, and export again."
    return [f"// {quoted(unfit[0].name)} is {unfit[0].dtype}, and {runtime} has only {listed(types)}.", f"// {remedy}"]


def stored(tensor: ModelTensor) -> str:
    """The end of an input's comment."""
    return "" if tensor.scale is None else f", as round(real / {tensor.scale:.9g}) {plus(tensor.zero_point or 0)}"


def real(tensor: ModelTensor, number: str, suffix: str = "") -> str:
    """The expression for what a quantized output's `number` stands for."""
    return f"({number} {plus(-(tensor.zero_point or 0))}) * {tensor.scale:.9g}{suffix}"


def plus(number: int) -> str:
    return f"{'-' if number < 0 else '+'} {abs(number)}"
