"""Measures how each general lowering scales, at two sizes ten times apart: the exponents of time, memory and file size.

Then it does the same for the CPU time of compiling and of checking, as programs grow in each direction.
It fails if an exponent is more than 0.2 above the algorithm's. A pattern picks the programs. See docs/benchmarks.md.
"""

from __future__ import annotations

import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from conversions import FAMILIES, seconds_to_convert
from jax import lax

from jax2tflite import emitter
from jax2tflite.schemas import Options

SLACK = 0.2
ROUNDS = 3
"""Runs of the two sizes are interleaved, since a shared machine's speed drifts."""
LEAST_MEMORY, LEAST_FILE = 1 << 20, 1 << 17
"""Smaller figures are rounded up to these. Small index tables are stored, so a small file may grow with the size."""
RUN = """
import sys, time, numpy as np
from ai_edge_litert.interpreter import Interpreter
def peak(): return int(next(x for x in open("/proc/self/status") if "VmHWM" in x).split()[1]) * 1024
arrays, model = list(np.load(sys.argv[2]).values()), Interpreter(sys.argv[1], num_threads=1)
other = np.ones(1 << 24)
before, times = peak(), []
model.allocate_tensors()
for detail, array in zip(model.get_input_details(), arrays): model.set_tensor(detail["index"], array)
while len(times) < 2 or (sum(times) < 0.1 and len(times) < 6):
    other += 1  # empties the caches, which would hold the small case and not the large one
    start = time.process_time(); model.invoke(); times.append(time.process_time() - start)
print(min(times), peak() - before)
"""


class Program(NamedTuple):
    function: Callable[..., Any]
    arguments: Callable[[int], tuple[Any, ...]]
    size: int
    time: float = 1
    """The algorithm's exponent, in which a logarithm counts as 0.1."""
    memory: float = 1
    file: float = 0


def floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def ints(high: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, high, shape, np.int32)


def vector(n: int) -> tuple[np.ndarray]:
    return (floats(n),)


def rows(n: int) -> tuple[np.ndarray]:
    return (floats(n, 64),)


def indexed(n: int) -> tuple[np.ndarray, ...]:
    return floats(n, 64), ints(n, n)


def definite(n: int) -> tuple[np.ndarray]:
    return (floats(n, n) @ floats(n, n).T / n + np.eye(n, dtype=np.float32),)


def scan(step: Callable[..., Any], x: jax.Array) -> jax.Array:
    return lax.scan(lambda state, u: (step(state, u),) * 2, x[0], x)[1]


def loop(step: Callable[..., Any], x: jax.Array) -> jax.Array:
    return lax.fori_loop(0, len(x), step, x)


def pooled(x: jax.Array) -> jax.Array:
    return lax.reduce_window(x, -np.inf, lax.max, (3, 3), (2, 2), "SAME")


def resampled(x: jax.Array) -> jax.Array:
    return lax.conv_general_dilated(x[None, None], floats(1, 1, 321), [44], [(160, 160)], [16])


PROGRAMS = {
    "gather": Program(lambda x, i: x[i], indexed, 10_000),
    "scatter, add": Program(lambda x, i: x.at[i].add(x), indexed, 10_000),
    "scatter, set": Program(lambda x, i: x.at[i].set(x), indexed, 10_000),
    "scatter, any function": Program(lambda x, i: x.at[i].apply(jnp.tanh), indexed, 1000),
    "sort": Program(jnp.argsort, vector, 30_000, time=1.1),
    "top_k": Program(lambda x: lax.top_k(x, 10), vector, 200_000),
    "reduce, any function": Program(lambda x: lax.reduce(x, -np.inf, jnp.logaddexp, [0]), vector, 100_000),
    "cummax": Program(lax.cummax, vector, 50_000),
    "associative_scan": Program(lambda x: lax.associative_scan(jnp.maximum, x), vector, 50_000),
    "pool": Program(pooled, rows, 10_000),
    "pool's gradient": Program(jax.grad(lambda x: pooled(x).sum()), rows, 1000),
    "resampling": Program(resampled, vector, 200_000),
    "antialiased resize": Program(
        lambda x: jax.image.resize(x, (len(x) // 3,) * 2, "cubic"), lambda n: (floats(n, n),), 400, 2, 2, file=1
    ),
    "fft": Program(jnp.fft.rfft, vector, 48_000, time=1.1, file=0.5),
    "histogram": Program(lambda x: jnp.histogram(x, 100)[0], vector, 50_000),
    "random bits": Program(lambda x: x + jax.random.normal(jax.random.key(x[0].astype(int)), x.shape), vector, 50_000),
    "integer product": Program(lambda x: x @ x, lambda n: (ints(1 << 30, n, n),), 100, 3, 2),
    "cholesky": Program(jnp.linalg.cholesky, definite, 100, 3, 2),
    "inverse": Program(jnp.linalg.inv, definite, 100, 3, 2),
    "qr": Program(lambda x: tuple(jnp.linalg.qr(x)), definite, 60, 3, 2),
    "eigh": Program(lambda x: tuple(jnp.linalg.eigh(x)), definite, 50, 3, 2),
    "svd": Program(jnp.linalg.svdvals, definite, 50, 3, 2),
    "eig": Program(jnp.linalg.eigvals, lambda n: (floats(n, n),), 10, 3, 2),
    "tridiagonal solve": Program(lambda x: lax.linalg.tridiagonal_solve(x * 0, x * 0 + 9, x, x[:, None]), vector, 3000),
    "scan's outputs": Program(lambda x: scan(lambda h, u: jnp.tanh(h + u), x), rows, 3000),
    "linear recurrence": Program(lambda x: scan(lambda h, u: 0.9 * h + u, x), vector, 200_000),
    "loop, rows in turn": Program(lambda x: loop(lambda i, x: x.at[i].add(jnp.tanh(x[i - 1])), x), rows, 2000),
    "loop, writes at any row": Program(lambda x, at: loop(lambda i, y: y.at[at[i]].add(x[i]), x), indexed, 10_000),
    "loop, reads at any row": Program(lambda x, at: loop(lambda i, y: y.at[at[i]].add(y[i] / 2), x), indexed, 1000),
    "loop, rows that it picks": Program(
        lambda x, at: loop(lambda i, y: y.at[at[i] ^ (y[i, 0] > 0)].add(y[i] / 2), x), indexed, 1000
    ),
}


def converted(program: Program, size: int, folder: Path) -> tuple[Path, Path]:
    """The model and its inputs."""
    artifact, model, samples = (folder / f"{size}.{kind}" for kind in ("jaxexport", "tflite", "npz"))
    np.savez(samples, *(arguments := program.arguments(size)))
    artifact.write_bytes(jax.export.export(jax.jit(program.function))(*arguments).serialize())
    emitter.convert(artifact, model, Options(backend="direct", parity="off"))
    return model, samples


def measured(model: Path, samples: Path) -> list[float]:
    """Seconds on one thread, the memory that a run adds to the process, and the file's size, in bytes."""
    printed = subprocess.run([sys.executable, "-c", RUN, model, samples], capture_output=True, check=True).stdout
    seconds, memory = map(float, printed.split())
    return [seconds, max(memory, LEAST_MEMORY), max(model.stat().st_size, LEAST_FILE)]


def main(pattern: str = "") -> int:
    excess = []
    print(f"{'':24} {'size':>7} {'ms':>8} {'at 10 x':>8}  exponents (the algorithm's) of time, memory and file")
    with tempfile.TemporaryDirectory() as scratch:
        for name, program in ((name, each) for name, each in PROGRAMS.items() if re.search(pattern, name)):
            both = [converted(program, program.size * times, Path(scratch)) for times in (1, 10)]
            small, large = np.median([[measured(*each) for each in both] for _ in range(ROUNDS)], 0)
            pairs = list(zip((math.log10(b / a) for a, b in zip(small, large)), program[3:]))
            excess += [name] * any(found > due + SLACK for found, due in pairs)
            exponents = "  ".join(f"{found:5.2f} ({due:.1f})" for found, due in pairs)
            print(f"{name:24} {program.size:7} {small[0] * 1e3:8.2f} {large[0] * 1e3:8.1f}  {exponents}", flush=True)
        print(f"\n{'':24} {'size':>7}  CPU seconds at that size and at 10 x, and the exponent, to compile and to check")
        for name, family in ((name, each) for name, each in FAMILIES.items() if re.search(pattern, name)):
            costs = [seconds_to_convert(family, family.size * times, Path(scratch)) for times in (1, 1, 10)]
            rows = [(a, b, math.log10(b / a)) for a, b in zip(*costs[1:])]  # the first run loads the libraries
            excess += [name] * any(found > 1 + SLACK for *_, found in rows)
            print(f"{name:24} {family.size:7}", *("{:8.2f} {:6.2f} {:5.2f}".format(*row) for row in rows), flush=True)
    print("Too steep:", "; ".join(excess) or "none")
    return bool(excess)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
