"""How conversion scales with depth, past 2 GB, and to a large chat model. See docs/benchmarks.md.

    python benchmarks/scaling.py [--chat] [--backend NAME]

It needs 6 GB of disk, or 8 GB with --chat.
"""

from __future__ import annotations

import argparse
import runpy
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import networks
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from measure import Cost, convert_command, cost
from safetensors.numpy import save_file

from jax2tflite import emitter
from jax2tflite.schemas import Options, Report

BACKENDS = ("direct", "tf")
WIDTH, LAYERS = 4096, 38
CHAT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def _described(backend: str, spent: Cost, size: int) -> str:
    ratio = spent.peak_bytes / size
    return f"{backend}: {spent}, {ratio:.2f} times the {size / 1e9:.2f} GB checkpoint, {spent.cpu_seconds:.0f} s of CPU"


def depth(folder: Path, backends: Sequence[str]) -> None:
    """In one warm process, so that no start-up time flatters the ratio."""
    paths = [folder / f"{layers}.jaxexport" for layers in (10, 100)]
    for path in paths:
        path.write_bytes(
            networks.exported(partial(networks.transformer, layers=int(path.stem)), "1, 16, 64", np.float32)
        )
    for backend in backends:
        seconds = []
        for path in (paths[0], *paths):
            start = time.perf_counter()
            emitter.convert(path, folder / "model.tflite", Options(backend=backend, parity="off"))
            seconds.append(time.perf_counter() - start)
        print(
            f"{backend}, 10 and 100 layers {seconds[1]:.1f} and {seconds[2]:.1f} s, ratio {seconds[2] / seconds[1]:.1f}"
        )


def large_checkpoint(folder: Path, backends: Sequence[str]) -> None:
    def apply(params: list[jax.Array], x: jax.Array) -> jax.Array:
        for w in params:
            x = x + jnp.tanh(x @ w)
        return x

    rng = np.random.default_rng(0)
    params = [(rng.random((WIDTH, WIDTH), np.float32) - 0.5) / WIDTH for _ in range(LAYERS)]
    x = rng.random((1, WIDTH), np.float32)
    artifact, weights, model = (folder / name for name in ("large.jaxexport", "large.safetensors", "large.tflite"))
    specs = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), (params, x))
    artifact.write_bytes(jax.export.export(jax.jit(apply))(*specs).serialize())
    save_file({f"params/{i}": w for i, w in enumerate(params)}, weights)
    wanted, size = apply(params, x), weights.stat().st_size
    for backend in backends:
        spent = cost(convert_command(artifact, model, "--weights", weights, "--backend", backend))
        assert spent.status == 0
        (got,) = Interpreter(str(model)).get_signature_runner()(x=x).values()
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-4)
        print(_described(backend, spent, size))
        model.unlink()


def chat_model(folder: Path, backends: Sequence[str]) -> None:
    """With `int4_weights` and the check. Fails unless it passes in under twice the memory of its checkpoint."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/guides/chat_model.py"))
    source, model = example["download"](CHAT_MODEL), folder / "chat.litertlm"
    (artifact := folder / "step.jaxexport").write_bytes(example["export"](source).serialize())
    size = sum(path.stat().st_size for path in source.glob("*.safetensors"))
    flags = "--format", "litertlm", "--weights", source, "--tokenizer", source, "--quantize", "int4_weights"
    for backend in backends:
        more = "--backend", backend, "--parity", "enforce", "--report", folder / "report.json"
        spent = cost(convert_command(artifact, model, *flags, *more))
        print(_described(backend, spent, size))
        print(Report.model_validate_json((folder / "report.json").read_bytes()).summary)
        assert spent.status == 0 and spent.peak_bytes < 2 * size


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chat", action="store_true", help=f"download and convert {CHAT_MODEL} instead")
    parser.add_argument("--backend", choices=BACKENDS)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for measure in [chat_model] if given.chat else [depth, large_checkpoint]:
            measure(Path(scratch), [given.backend] if given.backend else BACKENDS)
