"""Measures each kernel substitution against the plain form, and prints the table of docs/benchmarks.md.

    python benchmarks/kernels.py [--match PATTERN]

A layer is converted with and without the pass. The models are timed interleaved on one thread of this CPU and, after
`make arm-runtime`, have the instructions of one run counted on an emulated ARM64 core.
"""

from __future__ import annotations

import argparse
import dataclasses
import platform
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from jax import lax
from models import loaded, sample

from jax2tflite import emitter
from jax2tflite.emitter.runtimes import arm
from jax2tflite.emitter.targets import portable
from jax2tflite.schemas import Options

ARM = Path(__file__).resolve().parents[1] / ".tools/arm"
NHWC = ("NHWC", "HWIO", "NHWC")
SECONDS = 0.5

# The first run packs weights, and is not counted. The marks go between the lines of qemu's log.
ON_ARM = """
import os, sys
from ai_edge_litert.interpreter import Interpreter
for path in sys.argv[1:]:
    model = Interpreter(path, num_threads=1)
    model.allocate_tensors()
    for each in model.get_input_details():
        model.tensor(each["index"])().fill(1)
    model.invoke()
    os.write(2, b"START\\n")
    model.invoke()
    os.write(2, b"STOP\\n")
"""


class Case(NamedTuple):
    swap: str
    """The name of the pass under test."""
    title: str
    function: Callable[..., Any]
    shapes: Sequence[tuple[int, ...]]


def weights(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def depthwise(window: tuple[int, int], image: tuple[int, ...]) -> Case:
    def layer(x: jax.Array) -> jax.Array:
        filters = weights(*window, 1, image[3])
        return lax.conv_general_dilated(x, filters, (1, 1), "SAME", None, None, NHWC, image[3])

    return Case("split large depthwise filters", f"{list(window)} on {list(image)}", layer, [image])


def one_query(tokens: int, heads: int, width: int) -> Case:
    cache = (1, tokens, heads, width)
    shapes = [(1, 1, heads, width), cache, cache]
    return Case("read caches in place", f"Attention to {list(cache)}", jax.nn.dot_product_attention, shapes)


def few_queries(queries: int, tokens: int, heads: int) -> Case:
    def layer(q: jax.Array, x: jax.Array) -> jax.Array:
        keys, values = ((x @ w / heads / 64).reshape(1, tokens, heads, 64) for w in weights(2, 64 * heads, 64 * heads))
        return jax.nn.dot_product_attention(q, keys, values)

    shapes = [(1, queries, heads, 64), (1, tokens, 64 * heads)]
    return Case("reassociate attention projections", f"Attention of {queries} to {list(shapes[1])}", layer, shapes)


def batch_norm(*image: int) -> Case:
    scale, shift = weights(2, image[3])
    return Case("fuse batch norms", str(list(image)), lambda x: jax.nn.relu(x * scale + shift), [image])


def enlarged(side: int, channels: int) -> Case:
    image, size = (1, side, side, channels), (1, 2 * side, 2 * side, channels)
    return Case(
        "upsample by gathers", f"{list(image)}, doubled", lambda x: jax.image.resize(x, size, "nearest"), [image]
    )


def transposed(window: int, side: int, channels: int) -> Case:
    def layer(x: jax.Array) -> jax.Array:
        return lax.conv_transpose(x, weights(window, window, channels, channels // 2), (2, 2), "SAME")

    image = (1, side, side, channels)
    return Case("use sub-pixel convolutions", f"{[window] * 2} of stride 2 on {list(image)}", layer, [image])


def repeated(given: tuple[int, ...], shape: tuple[int, ...]) -> Case:
    def layer(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x.astype(np.int32), shape)

    return Case("tile broadcasts", f"int32 {list(given)} to {list(shape)}", layer, [given])


def patches(size: int, channels: int) -> Case:
    def layer(x: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(x, weights(size, size, 3, channels), (size, size), "VALID", None, None, NHWC)

    return Case(
        "flatten patch embeddings",
        f"{[size] * 2} on [1, 224, 224, 3], to {channels} channels",
        layer,
        [(1, 224, 224, 3)],
    )


CASES = [
    *(depthwise((7, 7), (1, 14, 14, 384)), depthwise((1, 31), (1, 1, 200, 144))),
    *(one_query(512, 12, 64), one_query(128, 4, 16)),
    *(few_queries(4, 500, 4), few_queries(1, 50, 8)),
    *(batch_norm(1, 28, 28, 256), batch_norm(1, 56, 56, 32)),
    *(enlarged(128, 3), enlarged(64, 24)),
    *(transposed(4, 16, 128), transposed(3, 32, 32), transposed(2, 32, 64)),
    *(repeated((1, 256), (128, 256)), repeated((128, 1), (128, 256))),
    *(patches(16, 192), patches(32, 192), patches(8, 96)),
]


def converted(case: Case, artifact: Path) -> list[Path]:
    """The models converted without and with the pass."""
    specs = (jax.ShapeDtypeStruct(shape, np.float32) for shape in case.shapes)
    artifact.write_bytes(jax.export.export(jax.jit(case.function))(*specs).serialize())
    target, models = portable.TARGET, [artifact.with_suffix(f".{form}.tflite") for form in ("plain", "swapped")]
    kept = {part: [x for x in getattr(target, part) if x.name != case.swap] for part in ("tuning", "fitting")}
    ops = []
    for model, each in zip(models, (dataclasses.replace(target, **kept), target)):
        with mock.patch.object(portable, "TARGET", each):
            ops.append(emitter.convert(artifact, model, Options(backend="direct", parity="off")).model.ops)
    assert ops[0] != ops[1], f"{case.swap} does not apply to {case.title}"
    return models


def time_ratio(artifact: Path, models: Sequence[Path]) -> float:
    """The median over pairs of runs, in CPU time."""

    def seconds(interpreter: Interpreter) -> float:
        start = time.thread_time()
        interpreter.invoke()
        return time.thread_time() - start

    inputs, wanted = sample(artifact)
    plain, swapped = (loaded(model, inputs, wanted) for model in models)
    assert plain and swapped, f"{artifact} differs from JAX"
    ratios, deadline = list[float](), time.thread_time() + SECONDS
    while time.thread_time() < deadline:
        ratios.append(seconds(plain) / seconds(swapped))
    return statistics.median(ratios)


def instructions(models: Sequence[Path]) -> list[int]:
    """qemu logs each block of code as it translates it, and each time that it runs. Python's own lies below 16 MiB."""
    qemu, *python = arm.command(ARM)
    logging = ["-d", "in_asm,exec,nochain", "-dfilter", "0x1000000..0xffffffffffff"]
    environment = {"PYTHONPATH": str(ARM / "ai_edge_litert"), "OPENBLAS_NUM_THREADS": "1"}
    command = [qemu, *logging, *python, "-P", "-s", "-c", ON_ARM, *models]
    lengths, block, count, counts = dict[int, int](), None, None, []
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as emulator:
        for line in emulator.stderr:
            if line.startswith(b"Trace"):
                count = count if count is None else count + lengths[int(line.split(b"/")[1], 16)]
            elif line.startswith(b"IN:"):
                block = None
            elif line.startswith(b"0x"):
                address = int(line.partition(b":")[0], 16)
                block = block or address
                lengths[block] = (address - block) // 4 + 1
            elif line == b"START\n":
                count = 0
            elif line == b"STOP\n":
                counts.append(count)
                count = None
    assert len(counts) == len(models), "the emulator stopped early"
    return counts


def cpu() -> str:
    if not (info := Path("/proc/cpuinfo")).exists():
        return platform.processor()
    facts = dict(re.findall(r"^(.*?)\s*: (.*)", info.read_text(), re.MULTILINE))
    vectors = [name for name in ("avx2", "avx512f") if name in facts.get("flags", "").split()]
    kind = [f"{name} {facts[name]}" for name in ("cpu family", "model", "CPU part") if name in facts]
    return f"{facts.get('model name', platform.machine())} ({', '.join([*kind, *vectors])})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="of the passes' names")
    pattern = parser.parse_args().match
    cases = [case for case in CASES if re.search(pattern, case.swap)]
    with tempfile.TemporaryDirectory() as folder:
        artifacts = [Path(folder, f"{number}.jaxexport") for number in range(len(cases))]
        pairs = list(map(converted, cases, artifacts))
        times = list(map(time_ratio, artifacts, pairs))
        counts = instructions([model for pair in pairs for model in pair]) if (ARM / "ready").exists() else []
    print(f"LiteRT {metadata.version('ai-edge-litert')}. Time on {cpu()}, and instructions on {arm.CORE}.\n")
    print("| Pass | Layer | Time | Instructions |\n| --- | --- | --- | --- |")
    for number, (case, ratio) in enumerate(zip(cases, times)):
        fewer = f"{counts[2 * number] / counts[2 * number + 1]:.2f}" if counts else "not counted"
        print(f"| {case.swap} | {case.title} | {ratio:.2f} | {fewer} |")


if __name__ == "__main__":
    main()
