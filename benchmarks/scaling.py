"""How conversion scales with depth, and past 2 GB. It needs 6 GB of disk. See docs/benchmarks.md."""

from __future__ import annotations

import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import networks
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from measure import convert_command, cost
from safetensors.numpy import save_file

from jax2tflite import emitter
from jax2tflite.schemas.options import Options

BACKENDS = ("direct", "tf")
WIDTH, LAYERS = 4096, 38


def depth(folder: Path) -> None:
    """In one warm process, so that no start-up time flatters the ratio."""
    paths = [folder / f"{layers}.jaxexport" for layers in (10, 100)]
    for path in paths:
        path.write_bytes(
            networks.exported(partial(networks.transformer, layers=int(path.stem)), "1, 16, 64", np.float32)
        )
    for backend in BACKENDS:
        seconds = []
        for path in (paths[0], *paths):
            start = time.perf_counter()
            emitter.convert(path, folder / "model.tflite", Options(backend=backend, parity="off"))
            seconds.append(time.perf_counter() - start)
        print(
            f"{backend}, 10 and 100 layers {seconds[1]:.1f} and {seconds[2]:.1f} s, ratio {seconds[2] / seconds[1]:.1f}"
        )


def large_checkpoint(folder: Path) -> None:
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
    for backend in BACKENDS:
        spent = cost(convert_command(artifact, model, "--weights", weights, "--backend", backend))
        (got,) = Interpreter(str(model)).get_signature_runner()(x=x).values()
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-4)
        print(
            f"{backend}: a {size / 1e9:.2f} GB checkpoint takes {spent}, {spent.peak_bytes / size:.2f} times its size"
        )
        model.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        depth(Path(scratch))
        large_checkpoint(Path(scratch))
