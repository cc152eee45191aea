"""Integer models on an Ethos-U55, beside TFLiteConverter's of the same Keras model, weights and samples.

    python -m benchmarks.npu [PATTERN] [--backend tf|direct] [--target ethos_u|micro]

Prints the SNR on unseen samples, the ops that Vela leaves to the CPU, and its estimates. Those count only what is on
the NPU, so they compare only where both models are wholly there.
"""

import argparse
import csv
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from jax2tflite.emitter.parity.fidelity import snr
from jax2tflite.emitter.tflite import StoredModel, operators

_VELA = (
    "-m ethosu.vela --accelerator-config ethos-u55-128 --config Arm/vela.ini "
    "--system-config Ethos_U55_High_End_Embedded --memory-mode Shared_Sram"
)
_CALIBRATING = 16


def _separable(nn: Any, x: Any, channels: int, stride: int, activation: str) -> Any:
    x = nn.DepthwiseConv2D(3, stride, "same", activation=activation)(x)
    return nn.Conv2D(channels, 1, activation=activation)(x)


def person_detector(nn: Any, x: Any) -> Any:
    x = nn.Conv2D(16, 3, 2, "same", activation="hard_swish")(x)
    for channels in (24, 40, 64):
        x = _separable(nn, x, channels, 2, "hard_swish")
        x = x * nn.Dense(channels, "sigmoid")(nn.Dense(8, "relu")(nn.GlobalAveragePooling2D(keepdims=True)(x)))
    return nn.Dense(10, "softmax")(nn.GlobalAveragePooling2D()(x))


def keywords_by_gru(nn: Any, x: Any) -> Any:
    x = _separable(nn, nn.Conv2D(32, (10, 4), (4, 2), "same", activation="relu")(x), 32, 1, "relu")
    return nn.Dense(12)(nn.GRU(32, unroll=True)(nn.Reshape((13, -1))(x)))


def gestures_by_lstm(nn: Any, x: Any) -> Any:
    return nn.Dense(6)(nn.GlobalAveragePooling1D()(nn.LSTM(32, return_sequences=True, unroll=True)(x)))


def transformer_block(nn: Any, x: Any) -> Any:
    x = x + nn.MultiHeadAttention(4, 16)(y := nn.LayerNormalization()(x), y)
    return x + nn.Dense(64)(nn.Dense(256, "gelu")(nn.LayerNormalization()(x)))


def causal_decoder_block(nn: Any, x: Any) -> Any:
    x = x + nn.MultiHeadAttention(4, 16)(y := nn.RMSNormalization()(x), y, use_causal_mask=True)
    y = nn.RMSNormalization()(x)
    return x + nn.Dense(64)(nn.Dense(128, "silu")(y) * nn.Dense(128)(y))


def small_segmenter(nn: Any, x: Any) -> Any:
    skip = nn.LeakyReLU(0.01)(nn.Conv2D(16, 3, padding="same")(x))
    x = nn.ReLU()(nn.GroupNormalization(4)(nn.Conv2D(32, 3, padding="same")(nn.MaxPooling2D()(skip))))
    return nn.Conv2D(2, 1)(nn.Concatenate()([nn.UpSampling2D(interpolation="bilinear")(x), skip]))


NETWORKS: dict[Callable[[Any, Any], Any], tuple[int, ...]] = {
    person_detector: (96, 96, 3),
    keywords_by_gru: (49, 10, 1),
    gestures_by_lstm: (20, 6),
    transformer_block: (32, 64),
    causal_decoder_block: (16, 64),
    small_segmenter: (32, 32, 3),
}


def convert(side: str, folder: Path, options: argparse.Namespace) -> None:
    """Keras has one back end for each process, so each side has its own, and gives its models the same weights."""
    os.environ["KERAS_BACKEND"] = side
    import keras

    for body, shape in NETWORKS.items():
        if not re.search(options.pattern, name := body.__name__):
            continue
        model, random = keras.Model(x := keras.Input(shape, 1), body(keras.layers, x)), np.random.default_rng(0)
        for each in model.weights:
            noise, is_kernel = random.standard_normal(each.shape), "kernel" in each.name
            fan_in = np.prod(each.shape[: -2 if "depthwise" in each.path else -1]) if is_kernel else 1
            each.assign(noise / np.sqrt(fan_in) if is_kernel else each.numpy() + 0.05 * noise)
        samples = list(random.standard_normal((2 * _CALIBRATING, 1, *shape), np.float32))
        if side == "jax":
            import jax2tflite

            settings = {"quantize": "int8", "quantize_io": "integer", "parity": "off"}
            settings |= {"backend": options.backend, "target": options.target}
            ours = jax2tflite.convert(
                lambda x, model=model: model(x), samples[0], samples=samples[:_CALIBRATING], **settings
            )
            ours.save(folder / f"{name}-{side}.tflite")
            np.savez(folder / name, given=samples[_CALIBRATING:], wanted=[model(x) for x in samples[_CALIBRATING:]])
        else:
            (folder / f"{name}-{side}.tflite").write_bytes(_googles(model, samples[:_CALIBRATING]))


def _googles(model: Any, samples: list[np.ndarray]) -> bytes:
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([x] for x in samples)
    converter.inference_input_type = converter.inference_output_type = tf.int8
    return bytes(converter.convert())


def _snr(model: Path, data: Any) -> float:
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter, got = Interpreter(str(model), experimental_op_resolver_type=kernels), []
    interpreter.allocate_tensors()
    (taken,), (given,) = interpreter.get_input_details(), interpreter.get_output_details()
    (in_scale, in_zero), (out_scale, out_zero) = taken["quantization"], given["quantization"]
    for x in data["given"]:
        interpreter.set_tensor(taken["index"], np.clip(np.rint(x / in_scale) + in_zero, -128, 127).astype(np.int8))
        interpreter.invoke()
        got.append((interpreter.get_tensor(given["index"]).astype(np.float32) - out_zero) * out_scale)
    return snr(np.array(got), data["wanted"])


def _row(model: Path, data: Any) -> str:
    command = [sys.executable, *_VELA.split(), "--output-dir", model.parent, model]
    if subprocess.run(command, capture_output=True).returncode:
        return f"{_snr(model, data):.1f} | Vela fails | |"
    (summary,) = csv.DictReader(next(model.parent.glob(f"{model.stem}_summary*.csv")).read_text().splitlines())
    left = sum(op.name != "CUSTOM" for op in operators(StoredModel(model.with_stem(f"{model.stem}_vela")).unpacked()))
    cycles, sram = float(summary["cycles_total"]), float(summary["sram_memory_used"])
    return f"{_snr(model, data):.1f} | {left} | {cycles:,.0f} | {1024 * sram:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--backend", default="direct")
    parser.add_argument("--target", default="ethos_u")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        return convert(options.side[0], Path(options.side[1]), options)
    with tempfile.TemporaryDirectory() as folder:
        for side in ("jax", "tensorflow"):
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--side", side, folder]
            if (run := subprocess.run(command, capture_output=True, text=True)).returncode:
                sys.exit(run.stderr)
        print("| Network | Converter | dB | Ops on the CPU | Cycles | SRAM, bytes |\n" + "| --- " * 6 + "|")
        for path in sorted(Path(folder).glob("*.npz")):
            for side, label in (("jax", "jax2tflite"), ("tensorflow", "TFLiteConverter")):
                print(
                    f"| {path.stem} | {label} | {_row(path.with_name(f'{path.stem}-{side}.tflite'), np.load(path))} |"
                )


if __name__ == "__main__":
    main()
