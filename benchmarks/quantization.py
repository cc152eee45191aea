"""The size, noise and latency of each quantized form of a model, beside float32.

    python -m benchmarks.quantization [ARTIFACT SAMPLES.npz]...

Without arguments it builds a MobileNetV2 and a small transformer, with random weights. All forms of a model take turns
on one thread, so that a busy machine slows them alike, and each keeps its least time.
"""

import argparse
import tempfile
import time
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from ai_edge_litert.interpreter import Interpreter

from jax2tflite import emitter
from jax2tflite.schemas.options import Options

MODES = ("none", "float16", "int8_weights", "int4_weights", "int8", "int16x8")
ROUNDS, SECONDS = 100, 5
RANDOM = np.random.default_rng(0)


class MobileNetV2(nn.Module):
    """Without its batch norms, which a conversion folds away."""

    @nn.compact
    def __call__(self, image):
        x = nn.relu6(nn.Conv(32, (3, 3), 2)(image))
        stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
        for stage, (width, count, stride) in enumerate(stages):
            for block in range(count):
                y = nn.relu6(nn.Conv(6 * x.shape[-1], (1, 1))(x)) if stage else x
                y = nn.Conv(y.shape[-1], (3, 3), 1 if block else stride, feature_group_count=y.shape[-1])(y)
                y = nn.Conv(width, (1, 1))(nn.relu6(y))
                x = x + y if block else y
        return nn.Dense(1000)(nn.relu6(nn.Conv(1280, (1, 1))(x)).mean((1, 2)))


class Encoder(nn.Module):
    """Of MiniLM's size."""

    @nn.compact
    def __call__(self, tokens):
        x = nn.LayerNorm()(nn.Embed(30522, 384)(tokens))
        for _ in range(6):
            x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(12)(x))
            x = nn.LayerNorm()(x + nn.Dense(384)(nn.gelu(nn.Dense(1536)(x))))
        return x.mean(1)


def built(module, samples, folder):
    def weights(like):
        return np.float32(RANDOM.normal(size=like.shape) / np.sqrt(like.size / like.shape[-1] if like.ndim > 1 else 4))

    params = jax.tree.map(weights, jax.eval_shape(module.init, jax.random.key(0), samples[0]))
    artifact = folder / f"{type(module).__name__}.jaxexport"
    artifact.write_bytes(jax.export.export(jax.jit(lambda x: module.apply(params, x)))(samples[0]).serialize())
    np.savez(artifact.with_suffix(".npz"), samples)
    return artifact, artifact.with_suffix(".npz")


def loaded(path, samples):
    """With the first sample's inputs."""
    interpreter = Interpreter(str(path), num_threads=1)
    with np.load(samples) as arrays:
        inputs = {}
        for position, port in enumerate(interpreter.get_input_details()):
            array = arrays[port["name"] if port["name"] in arrays else f"arr_{position}"]
            inputs[port["name"]] = (array[0] if array.ndim > len(port["shape"]) else array).astype(port["dtype"])
    runner = interpreter.get_signature_runner()
    return lambda: runner(**inputs)


def latencies(runs):
    """In processor time. A slow form leaves the turns once it has had its share."""
    times = {mode: [] for mode in runs}
    for _ in range(ROUNDS):
        for mode, run in runs.items():
            if len(times[mode]) < 2 or sum(times[mode]) < SECONDS:
                started = time.thread_time()
                run()
                times[mode].append(time.thread_time() - started)
    return {mode: min(each) for mode, each in times.items()}


def measure(artifact, samples, modes, folder):
    reports, runs = {}, {}
    for mode in ("none", *modes):
        options, path = Options(backend="direct", parity="report", quantize=mode), folder / f"{mode}.tflite"
        reports[mode] = emitter.convert(artifact, path, options, samples=[samples])
        runs[mode] = loaded(path, samples)
    times = latencies(runs)
    for mode, report in reports.items():
        ratios = [x.snr for check in report.checks for x in check.outputs if x.snr is not None]
        size, noise = report.model.size, f"{min(ratios):g} dB" if ratios else ""
        print(
            f"| {artifact.stem} | `{mode}` | {size / 1e6:.1f} MB | {size / reports['none'].model.size:.2f} | {noise} "
            f"| {1000 * times[mode]:.1f} ms | {times[mode] / times['none']:.2f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, metavar="ARTIFACT SAMPLES.npz")
    parser.add_argument("--mode", action="append", choices=MODES[1:], help="only this one; repeat it for more")
    arguments = parser.parse_args()
    print("| Model | `quantize` | Size | Of float32 | Signal to noise | Latency | Of float32 |\n" + "| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        models = list(zip(arguments.files[::2], arguments.files[1::2], strict=True)) or [
            built(MobileNetV2(), np.float32(RANDOM.normal(size=(2, 1, 224, 224, 3))), folder),
            built(Encoder(), RANDOM.integers(0, 30522, (2, 1, 64), np.int32), folder),
        ]
        for artifact, samples in models:
            measure(artifact, samples, arguments.mode or MODES[1:], folder)


if __name__ == "__main__":
    main()
