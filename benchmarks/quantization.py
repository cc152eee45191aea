"""The loss, size and latency of trained models, as quantized by us, by litert-quantizer and by ONNX Runtime.

    python -m benchmarks.quantization [--match PATTERN] [ARTIFACT SAMPLES.npz]

It needs the `benchmarks` extra. Your own model must have one input and one output: half of its samples calibrate, and
the others score. Loss is the mean KL divergence from JAX for `logits`, and otherwise 1 - cosine. Size is a share of the
float .tflite's, and latency of the float model's in the same runtime. All forms run interleaved on one thread, so a
busy machine slows them alike, and each reports its least processor time.
"""

import argparse
import contextlib
import re
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import jax
import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from litert_quantizer import quantizer, recipe
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from scipy.special import log_softmax

from jax2tflite import emitter
from jax2tflite.schemas import Options

MODES = ("int8_weights", "int4_weights", "int8")
RECIPES = dict(zip(MODES, (recipe.dynamic_wi8_afp32, recipe.dynamic_wi4b32_afp32, recipe.static_wi8_ai8)))


class Subject:
    """Each method that takes a mode writes a quantized form of the model."""

    def __init__(self, artifact, samples, folder):
        self.artifact, self.samples, self.folder = artifact, samples, folder
        np.savez(folder / "samples.npz", samples)
        self.floats = {".tflite": folder / "float.tflite", ".onnx": folder / "float.onnx"}
        (signature,) = self._convert(self.floats[".tflite"]).signatures
        (self.input,), (self.output,) = ([port.name for port in side] for side in (signature.inputs, signature.outputs))
        emitter.convert(artifact, folder / "saved.zip", Options(format="saved_model", parity="off"))
        shutil.unpack_archive(folder / "saved.zip", folder / "saved")
        flags = ["--saved-model", folder / "saved", "--opset", "18", "--output", self.floats[".onnx"]]
        subprocess.run([sys.executable, "-m", "tf2onnx.convert", *flags], check=True, capture_output=True)

    def _convert(self, path, mode="none", samples=(), **others):
        options = Options(backend="direct", parity="off", quantize=mode, **others)
        return emitter.convert(self.artifact, path, options, samples=samples)

    def ours(self, mode, path):
        self._convert(path, mode, [self.folder / "samples.npz"])

    def ours_without_samples(self, mode, path):
        self._convert(path, mode)

    def ours_for_latency(self, mode, path):
        self._convert(path, mode, [self.folder / "samples.npz"], optimize_for="latency")

    def litert(self, mode, path):
        tool = quantizer.Quantizer(str(self.floats[".tflite"]), RECIPES[mode]())
        ranges = tool.calibrate({"serving_default": [{self.input: x} for x in self.samples]}, num_threads=1)
        path.write_bytes(tool.quantize(ranges).quantized_model)

    def onnx(self, mode, path):
        """With a scale for each channel or block of 32, as the others have."""
        source = self.floats[".onnx"]
        if mode == "int8_weights":  # with signed weights, x86 without VNNI saturates, and convolutions have no kernel
            quantization.quantize_dynamic(source, path, per_channel=True, weight_type=quantization.QuantType.QUInt8)
        elif mode == "int4_weights":
            tool = MatMulNBitsQuantizer(str(source), block_size=32, is_symmetric=True, accuracy_level=4)
            tool.process()
            tool.model.save_model_to_file(str(path))
        else:
            quantization.quantize_static(source, path, Feed({self.input: x} for x in self.samples), per_channel=True)

    def loaded(self, path):
        if path.suffix == ".tflite":
            runner = Interpreter(str(path), num_threads=1).get_signature_runner()
            return partial(self._in_litert, runner)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.x64quantprecision", "1")
        session = onnxruntime.InferenceSession(path, options)
        return lambda x: session.run(None, {self.input: x})[0]

    def _in_litert(self, runner, x):
        """litert-quantizer's static recipe makes the inputs and outputs integers too."""
        step, zero = runner.get_input_details()[self.input]["quantization"]
        x = np.int8(np.clip(np.rint(x / step) + zero, -128, 127)) if step else x
        result = runner(**{self.input: x})[self.output]
        step, zero = runner.get_output_details()[self.output]["quantization"]
        return (np.float32(result) - zero) * step if step else result

    def loss(self, got, want):
        got, want = np.float64(got), np.float64(want)
        if "logit" not in self.output:
            return 1 - np.vdot(got, want) / np.linalg.norm(got) / np.linalg.norm(want)
        got, want = log_softmax(got, -1), log_softmax(want, -1)
        return (np.exp(want) * (want - got)).sum(-1).mean()


class Feed(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self._inputs = inputs

    def get_next(self):
        return next(self._inputs, None)


TOOLS = {
    "jax2tflite": (Subject.ours, ".tflite", MODES),
    "Without samples": (Subject.ours_without_samples, ".tflite", MODES[:2]),
    "`optimize_for=latency`": (Subject.ours_for_latency, ".tflite", ["int4_weights"]),
    "litert-quantizer": (Subject.litert, ".tflite", MODES),
    "ONNX Runtime": (Subject.onnx, ".onnx", MODES),
}


def measure(name, artifact, samples, unseen, folder):
    subject = Subject(artifact, samples, folder)
    paths = dict(subject.floats)
    runs = {key: subject.loaded(path) for key, path in paths.items()}
    for tool, (make, suffix, modes) in TOOLS.items():
        for mode in modes:
            try:
                with contextlib.redirect_stdout(sys.stderr):
                    make(subject, mode, path := folder / f"{tool} {mode}{suffix}")
                (run := subject.loaded(path))(samples[0])
                paths[tool, mode], runs[tool, mode] = path, run
            except Exception:
                traceback.print_exc()

    reference = jax.jit(jax.export.deserialize(bytearray(artifact.read_bytes())).call)
    losses, times = {key: [] for key in runs}, {key: [] for key in runs}
    for x in unseen:
        (want,) = map(np.asarray, jax.tree.leaves(reference(x)))
        for key, run in runs.items():
            started = time.thread_time()
            got = run(x)
            times[key].append(time.thread_time() - started)
            losses[key].append(subject.loss(got, want))
    assert all(np.mean(losses[key]) < 1e-5 for key in subject.floats), "A float model differs from JAX."

    def cell(mode, tool):
        if (path := paths.get(key := (tool, mode))) is None:
            return "fails" if mode in TOOLS[tool][2] else ""
        size = path.stat().st_size / paths[".tflite"].stat().st_size
        return f"{np.mean(losses[key]):.2g}; {size:.2f}; {min(times[key]) / min(times[path.suffix]):.2f}"

    for mode in MODES:
        print(f"| {name} | `{mode}` | {' | '.join(map(partial(cell, mode), TOOLS))} |", flush=True)


def published(pattern, folder):
    from benchmarks.trained import MODELS

    for name in filter(re.compile(pattern).search, MODELS):
        function, samples, unseen = MODELS[name]()
        artifact = folder / f"{name}.jaxexport"
        artifact.write_bytes(jax.export.export(jax.jit(function))(samples[0]).serialize())
        yield name, artifact, samples, unseen


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, metavar="ARTIFACT SAMPLES.npz")
    parser.add_argument("--match", default="", help="only the built-in models whose names fit")
    arguments = parser.parse_args()
    print(f"| Model | `quantize` | {' | '.join(TOOLS)} |\n{'| --- ' * (2 + len(TOOLS))}|")
    with tempfile.TemporaryDirectory() as scratch:
        models = published(arguments.match, Path(scratch))
        if arguments.files:
            artifact, samples = arguments.files
            (stacked,) = np.load(samples).values()
            models = [(artifact.stem, artifact, *np.array_split(stacked, 2))]
        for model in models:
            with tempfile.TemporaryDirectory() as folder:
                measure(*model, Path(folder))


if __name__ == "__main__":
    main()
