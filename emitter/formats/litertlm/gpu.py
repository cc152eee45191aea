"""What LiteRT-LM's GPU back end needs of a model, beyond what LiteRT's GPU accelerator does."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from jax2tflite.emitter.formats.litertlm.contract import Steps
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Program, dims
from jax2tflite.emitter.runtimes import Interpreter, RunFailed, Worker
from jax2tflite.emitter.targets import Target
from jax2tflite.emitter.targets.gpu import check, limits
from jax2tflite.emitter.tflite import ModelFile, StoredModel
from jax2tflite.schemas import InvalidOption, Obstacle, Options

_MOST_TRACED_TOKENS = 16


def adapted(target: Target) -> Target:
    """LiteRT-LM has its own build of the accelerator, which runs int4, and it leaves no op to the CPU."""
    remedy = "Write that line another way, or convert for the CPU with target=litert."
    return dataclasses.replace(target, faults=limits.faults, remedy=remedy)


def check_request(steps: Steps, options: Options) -> None:
    if options.cpu_fallback:
        raise InvalidOption("LiteRT-LM runs a model wholly on the GPU, or not at all. Leave `cpu_fallback` out.")
    if dims.is_symbolic(steps.context):
        raise InvalidOption(
            "LiteRT-LM cannot grow a cache on the GPU. "
            f"Set `dims` to the most tokens in a conversation, such as `{steps.context}=1024`."
        )


def with_copied_cache(program: Program) -> Program:
    """Gives the cache the other names that LiteRT-LM knows, so that the accelerator copies it in and out.

    The accelerator binds a tensor directly if its name starts with "kv", and LiteRT-LM swaps such an input with its
    output after each call. On WebGPU, a background thread records the commands of a later call from those bindings.
    If the next call starts before that thread ends, the later call reads an outdated cache, with no error.
    """
    inputs, outputs = (
        {re.sub(r"^kv_cache_([kv])", r"\1_cache", name): x for name, x in each.items()}
        for each in (program.inputs, program.outputs)
    )
    return dataclasses.replace(program, inputs=inputs, outputs=outputs)


def overflows(
    model: ModelFile, stored: StoredModel, entries: Sequence[Entry], tokens: Sequence[int], seconds: float
) -> list[Obstacle]:
    """The ops that leave float16's range as the short signatures read the first of the tokens."""
    found: list[Obstacle] = []
    with contextlib.closing(Worker.current(seconds)) as worker, contextlib.suppress(RunFailed):
        for entry in entries:
            if (length := entry.inputs[0].shape[1]) <= _MOST_TRACED_TOKENS:
                inputs = {port.name: np.zeros(port.shape, port.dtype) for port in entry.inputs}
                inputs["tokens"][0], inputs["input_pos"][:] = np.resize(tokens, length), range(length)
                found += check.overflows(model, Interpreter("xnnpack", worker, stored, True), entry, inputs)
    return check.likeliest(found)
