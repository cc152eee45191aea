"""Benchmarks our models against those of other converters, and times the conversions. See docs/benchmarks.md.

    python benchmarks/models.py [--backend direct] [--match PATTERN] [--artifacts FOLDER] [--chart FILE.svg]

Each conversion runs in its own process. Models run on one thread, interleaved, and are timed only if they match JAX.
"""

from __future__ import annotations

import argparse
import html
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from measure import convert_command, cost

HERE = Path(__file__).parent
SECONDS = 3


def sample(artifact: Path) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Inputs, with 8 for each symbolic size and small positive integers, and JAX's outputs for them."""
    exported, rng = jax.export.deserialize(bytearray(artifact.read_bytes())), np.random.default_rng(0)
    inputs = []
    for aval in exported.in_avals:
        shape = [size if isinstance(size, int) else 8 for size in aval.shape]
        inputs.append(
            (rng.normal(size=shape) if aval.dtype.kind == "f" else rng.integers(1, 9, shape)).astype(aval.dtype)
        )
    args, kwargs = jax.tree.unflatten(exported.in_tree, inputs)
    return inputs, [np.asarray(x) for x in jax.tree.leaves(exported.call(*args, **kwargs))]


def loaded(model: Path, inputs: list[np.ndarray], wanted: list[np.ndarray]) -> Interpreter | None:
    try:
        interpreter = Interpreter(str(model), num_threads=1)
        for detail, x in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.resize_tensor_input(detail["index"], x.shape)
        interpreter.allocate_tensors()
        for detail, x in zip(interpreter.get_input_details(), inputs):
            interpreter.set_tensor(detail["index"], x)
        interpreter.invoke()
    except (ValueError, RuntimeError):
        return None
    got = (interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details())
    is_right = all(np.allclose(x, y, rtol=2e-3, atol=2e-3 * np.abs(y).mean()) for x, y in zip(got, wanted))
    return interpreter if is_right else None


def latencies(interpreters: dict[str, Interpreter]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in interpreters}
    deadline, rounds = time.perf_counter() + SECONDS, 0
    while rounds < 7 or time.perf_counter() < deadline:
        rounds += 1
        for name, interpreter in interpreters.items():
            start = time.perf_counter()
            interpreter.invoke()
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(each) for name, each in times.items()}


def benchmark(artifact: Path, backend: str, peers: list[str], folder: Path) -> float | None:
    """Prints a row of the table, and returns the better peer's latency over ours."""
    models = {name: folder / f"{artifact.stem}.{name}.tflite" for name in ("ours", *peers)}
    commands = {peer: [sys.executable, HERE / "peers.py", peer, artifact, models[peer]] for peer in peers}
    commands = {"ours": convert_command(artifact, models["ours"], "--backend", backend), **commands}
    costs = {name: cost(command) for name, command in commands.items()}
    inputs, wanted = sample(artifact)
    timed = latencies({name: found for name, path in models.items() if (found := loaded(path, inputs, wanted))})
    of_peers = [timed[peer] for peer in peers if peer in timed]
    ratio = min(of_peers) / timed["ours"] if of_peers and "ours" in timed else None
    cells = [f"{timed[name]:.3g} ms; {costs[name]}" if name in timed else "fails" for name in models]
    print(f"| {artifact.stem} | {' | '.join(cells)} | {f'{ratio:.2f}' if ratio else ''} |", flush=True)
    for path in models.values():
        path.unlink(missing_ok=True)
    return ratio


def chart(ratios: dict[str, float]) -> str:
    """Bars on a logarithmic scale, from a line at 1."""
    rows = []
    for i, (name, ratio) in enumerate(sorted(ratios.items(), key=lambda item: -item[1])):
        y, end = 34 + 22 * i, 210 + 100 * np.log2(ratio)
        rows.append(
            f'<text x="170" y="{y + 12}" text-anchor="end">{html.escape(name)}</text>'
            f'<rect x="{min(end, 210):.0f}" y="{y}" width="{max(1, abs(end - 210)):.0f}" height="16" fill="#2a6fb0"/>'
            f'<text x="{max(end, 210) + 6:.0f}" y="{y + 12}">{ratio:.2f}</text>'
        )
    height = 44 + 22 * len(rows)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}" style="font: 13px sans-serif">'
        f'<rect width="680" height="{height}" fill="white"/>'
        '<text x="10" y="20" font-weight="bold">Latency of the better peer\'s model over ours (log scale)</text>'
        f'{"".join(rows)}<path d="M210 28V{height - 6}" stroke="black"/></svg>\n'
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="direct")
    parser.add_argument("--peers", default="litert,jax2tf")
    parser.add_argument("--match", default="")
    parser.add_argument("--artifacts", type=Path, help="benchmark these *.jaxexport files, not the built-in networks")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    peers = options.peers.split(",")
    for peer in peers:
        cost([sys.executable, HERE / "peers.py", peer])  # installs it, outside the timing
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if not options.artifacts:
            cost([sys.executable, HERE / "networks.py", folder, options.match])
        artifacts = [
            x for x in sorted((options.artifacts or folder).glob("*.jaxexport")) if re.search(options.match, x.stem)
        ]
        print(f"| Model | ours | {' | '.join(peers)} | Ratio |\n{'| --- ' * (len(peers) + 3)}|")
        ratios = {x.stem: ratio for x in artifacts if (ratio := benchmark(x, options.backend, peers, folder))}
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios.values()):.2f}")
    if options.chart:
        options.chart.write_text(chart(ratios))


if __name__ == "__main__":
    main()
