"""Families of programs that grow in one direction each, and the CPU time of converting them. `growth.py` runs them.

Run by itself, it measures wav2vec 2.0 on speech of any length.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax2tflite import emitter
from jax2tflite.schemas import Options

WIDTH = 16
LEAST_SECONDS = 0.05
"""Shorter times are rounded up to this, since the check's time is a difference of two measurements."""


class Family(NamedTuple):
    signatures: Callable[[int], list[jax.export.Exported]]
    size: int


def weights(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / np.float32(np.prod(shape[:-1]) ** 0.5)


def exported(function: Callable[..., Any], *shapes: str) -> jax.export.Exported:
    scope = jax.export.SymbolicScope()
    specs = (jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), np.float32) for shape in shapes)
    return jax.export.export(jax.jit(function))(*specs)


def layer(seed: int, x: jax.Array) -> jax.Array:
    return x + jax.nn.gelu(jax.nn.standardize(x) @ weights(seed, WIDTH, WIDTH))


def deep(count: int, batch: str = "2") -> list[jax.export.Exported]:
    def network(x: jax.Array) -> jax.Array:
        for seed in range(count):
            x = layer(seed, x)
        return x

    return [exported(network, f"{batch}, {WIDTH}")]


def shrinking(count: int) -> list[jax.export.Exported]:
    """Convolutions without padding, of which every fourth has a stride. Each size depends on the one before."""

    def network(x: jax.Array) -> jax.Array:
        for seed in range(count):
            stride, axes = 1 + (seed % 4 == 0), ("NWC", "WIO", "NWC")
            x = jnp.tanh(lax.conv_general_dilated(x, weights(seed, 3, 4, 4), [stride], "VALID", None, None, axes))
        return x

    return [exported(network, "1, n + 1000, 4")]


def with_symbols(count: int) -> list[jax.export.Exported]:
    shapes = (f"n{i}, {WIDTH}" for i in range(count))
    return [exported(lambda *xs: layer(0, jnp.concatenate([x[1:] for x in xs])), *shapes)]


def with_inputs(count: int) -> list[jax.export.Exported]:
    return [exported(lambda *xs: sum(jnp.tanh(x) for x in xs), *[f"2, {WIDTH}"] * count)]


def with_outputs(count: int) -> list[jax.export.Exported]:
    return [exported(lambda x: [jnp.tanh(x * (1 + i / count)) for i in range(count)], f"2, {WIDTH}")]


def with_states(count: int) -> list[jax.export.Exported]:
    return [exported(lambda *xs: [x - 0.1 * jnp.tanh(x) for x in xs], *[f"2, {WIDTH}"] * count)]


def with_signatures(count: int) -> list[jax.export.Exported]:
    return [exported(lambda x, seed=seed: layer(seed, layer(0, x)), f"2, {WIDTH}") for seed in range(count)]


FAMILIES = {
    "depth": Family(deep, 20),
    "depth, any batch": Family(lambda count: deep(count, "b"), 20),
    "depth, any length": Family(shrinking, 2),
    "symbols": Family(with_symbols, 3),
    "ports, inputs": Family(with_inputs, 100),
    "ports, outputs": Family(with_outputs, 100),
    "ports, both": Family(with_states, 50),
    "signatures": Family(with_signatures, 3),
}


def cpu_seconds() -> float:
    """Of this process and of its finished children."""
    return sum(os.times()[:4])


def seconds_to_convert(family: Family, size: int, folder: Path) -> tuple[float, float]:
    """The CPU time of compiling, and what the parity check adds to it."""
    paths, seconds = {}, []
    for number, signature in enumerate(family.signatures(size)):
        paths[f"f{number}"] = folder / f"f{number}.jaxexport"
        paths[f"f{number}"].write_bytes(signature.serialize())
    for parity in ("off", "report"):
        start = cpu_seconds()
        report = emitter.convert(paths, folder / "model.tflite", Options(backend="direct", parity=parity))
        seconds.append(cpu_seconds() - start)
    assert report.verdict == "pass", report.summary
    return max(seconds[0], LEAST_SECONDS), max(seconds[1] - seconds[0], LEAST_SECONDS)


def wav2vec2(_: int) -> list[jax.export.Exported]:
    from trained import wav2vec2_base  # it needs packages that the families do not

    shape = jax.export.symbolic_shape("1, n", constraints=["n >= 400"])
    return [jax.export.export(jax.jit(wav2vec2_base()))(jax.ShapeDtypeStruct(shape, np.float32))]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compiling, checking = seconds_to_convert(Family(wav2vec2, 1), 1, Path(scratch))
    print(f"wav2vec2-base-960h takes {compiling:.1f} CPU seconds to compile, and {checking:.1f} more to check")
