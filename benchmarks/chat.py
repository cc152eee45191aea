"""Benchmarks SmolLM2-135M-Instruct against litert-torch's export for speed and loss, and against llama.cpp for loss.

    python benchmarks/chat.py --peer PYTHON [--llama-cpp] [--text FILE] [--only speed|loss] [--folder DIR]

PYTHON has litert-torch 0.10, `transformers<5.10` and TensorFlow. With --llama-cpp it has `gguf` too, and
`llama-quantize` and `llama-perplexity` are on PATH. Models that the folder holds already are used again.
"""

from __future__ import annotations

import argparse
import json
import resource
import runpy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from chat_loss import print_losses
from measure import convert_command

DEPTHS, DECODED, ROUNDS = (25, 512, 2048), 48, 3
PEER_OPTIONS = {"cache_length": 2176, "prefill_lengths": [32, 128], "fuse_qkv": True, "fuse_gate_up": True}
"""A cache that just fits the benchmark, in whole prefills. `enable_dynamic_shape` fails on this model."""
OUR_FLAGS = {
    "int8_weights": ["--quantize", "int8_weights"],
    "int8_weights, float cache": ["--quantize", "int8_weights", "--quantize-cache", "float"],
    "int4_weights": ["--quantize", "int4_weights"],
}
_EXPORT = (
    "import json, sys; from litert_torch.generative.export_hf.export import export; "
    "export(sys.argv[1], sys.argv[2], **json.loads(sys.argv[3]))"
)
_DENSE_ROWS, _DENSE_SHAPE = 512, (576, 1536)


class Models:
    """Each is made when it is first asked for."""

    def __init__(self, folder: Path, peer: str) -> None:
        self.folder, self.peer = folder, peer
        self.example = runpy.run_path(str(Path(__file__).parents[1] / "examples/guides/chat_model.py"))
        self.source: Path = self.example["download"](self.example["NAME"])

    @cached_property
    def exported(self) -> Any:
        return self.example["export"](self.source)

    def ours(self, name: str) -> Path:
        if not (path := self.folder / f"{name.replace(', ', '_').replace(' ', '_')}.litertlm").exists():
            (artifact := self.folder / "step.jaxexport").write_bytes(self.exported.serialize())
            flags = "--format", "litertlm", "--backend", "direct", "--weights", self.source, "--tokenizer", self.source
            subprocess.run(convert_command(artifact, path, *flags, *OUR_FLAGS[name]), check=True)
        return path

    def theirs(self) -> Path:
        if not (path := self.folder / "peer/model.litertlm").exists():
            subprocess.run([self.peer, "-c", _EXPORT, self.source, path.parent, json.dumps(PEER_OPTIONS)], check=True)
        return path

    def gguf(self, kind: str) -> Path:
        if not (whole := self.folder / "F32.gguf").exists():
            subprocess.run([self.peer, Path(__file__).with_name("chat_gguf.py"), self.source, whole], check=True)
        if not (path := self.folder / f"{kind}.gguf").exists():
            subprocess.run(["llama-quantize", whole, path, kind], check=True, capture_output=True)
        return path

    def dense(self) -> Path:
        """One dense layer with int8 weights."""
        import jax2tflite

        if not (path := self.folder / "dense.tflite").exists():
            weights = np.random.default_rng(0).standard_normal(_DENSE_SHAPE, np.float32)
            options = {"backend": "direct", "parity": "off", "target": "litert", "quantize": "int8_weights"}
            jax2tflite.convert(lambda x: x @ weights, np.ones((_DENSE_ROWS, len(weights)), "f"), **options).save(path)
        return path


def timed(model: str) -> dict[str, float]:
    """Milliseconds of CPU time for a token, measured in this process."""
    import litert_lm as lm

    figures, greedy = {}, lm.SamplerConfig(top_k=1)
    with lm.Engine(model, lm.Backend.CPU(thread_count=1), cache_dir=":nocache", enable_benchmark=True) as engine:
        for depth in (DEPTHS[0], *DEPTHS):  # the first pays for loading
            prompt = " ".join(("one two three four five six seven eight " * depth).split()[:depth])
            with engine.create_session(
                apply_prompt_template=False, max_output_tokens=DECODED, sampler_config=greedy
            ) as run:
                start = time.process_time()
                run.run_prefill([prompt])
                middle = time.process_time()
                run.run_decode()
                end, counts = time.process_time(), run.get_benchmark_info()
            figures[f"Prefill of {depth:,}"] = 1e3 * (middle - start) / counts.last_prefill_token_count
            figures[f"Decode at {depth:,}"] = 1e3 * (end - middle) / counts.last_decode_token_count
    return figures | {"Peak memory, MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3}


def floors(models: Models) -> dict[str, float]:
    """In milliseconds: to read the weights and the int8 cache once, and to run prefill's dense layers alone."""
    from ai_edge_litert.interpreter import Interpreter

    def seconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(9):
            start = time.process_time()
            work()
            times.append(time.process_time() - start)
        return statistics.median(times)

    config = json.loads((models.source / "config.json").read_text())
    model, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_key_value_heads"]
    width = model // config["num_attention_heads"]
    for_the_cache = 2 * model * heads * width
    in_a_layer = for_the_cache + 2 * model**2 + 3 * model * config["intermediate_size"]
    memory = np.ones(layers * in_a_layer + model * config["vocab_size"], np.uint8)
    a_byte = seconds(memory.max) / memory.size
    dense = Interpreter(str(models.dense()), num_threads=1)
    dense.allocate_tensors()
    a_product = seconds(dense.invoke) / (_DENSE_ROWS * np.prod(_DENSE_SHAPE))
    found = {}
    for depth in DEPTHS:
        cache = 2 * layers * heads * (width + 4) * (depth + DECODED // 2)
        found[f"Prefill of {depth:,}"] = 1e3 * a_product * ((layers - 1) * in_a_layer + for_the_cache)
        found[f"Decode at {depth:,}"] = 1e3 * a_byte * (memory.size + cache)
    return found


def print_speeds(models: Models) -> None:
    """Runs are interleaved, each in its own process, and each figure is the median."""
    commands = [[sys.executable, __file__, "--time", path] for path in (models.ours("int8_weights"), models.theirs())]
    rounds = [
        [*(json.loads(subprocess.check_output(x, stderr=subprocess.DEVNULL)) for x in commands), floors(models)]
        for _ in range(ROUNDS)
    ]
    print("| Milliseconds for a token | jax2tflite | litert-torch | Ratio | Floor |\n" + "| --- " * 5 + "|")
    for name in rounds[0][0]:
        ours, theirs, floor = (statistics.median(x[side].get(name, 0) for x in rounds) for side in range(3))
        digits = 0 if not floor else 1
        print(f"| {name} | {ours:.{digits}f} | {theirs:.{digits}f} | {theirs / ours:.2f} | {f'{floor:.1f} ' * digits}|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", default=sys.executable)
    parser.add_argument("--llama-cpp", action="store_true")
    parser.add_argument("--text", type=Path, help="at least 2,048 tokens, in place of Python's language reference")
    parser.add_argument("--only", choices=["speed", "loss"])
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/jax2tflite-benchmarks/chat")
    parser.add_argument("--time", help="only time this model")
    given = parser.parse_args()
    if given.time:
        print(json.dumps(timed(given.time)))
        sys.exit()
    given.folder.mkdir(parents=True, exist_ok=True)
    made = Models(given.folder, given.peer)
    if given.only != "loss":
        print_speeds(made)
    if given.only != "speed":
        files = {f"`{name}`": made.ours(name) for name in OUR_FLAGS} | {"litert-torch": made.theirs()}
        kinds = ("F32", "Q8_0", "Q4_K_M", "Q4_0") if given.llama_cpp else ()
        files |= {f"llama.cpp {kind}": made.gguf(kind) for kind in kinds}
        print_losses(made.exported, made.source, files, given.text)
