"""Benchmarks SmolLM2-135M-Instruct with int8 weights against litert-torch's export, both in LiteRT-LM on one thread.

    python benchmarks/chat.py --peer PYTHON [--folder DIR]

PYTHON has litert-torch 0.10, `transformers<5.10` and TensorFlow. Models that the folder holds already are used again.
"""

from __future__ import annotations

import argparse
import json
import resource
import runpy
import subprocess
import sys
import time
from pathlib import Path

from measure import convert_command

DEPTHS, DECODED, ROUNDS = (25, 512), 48, 3
PEER_OPTIONS = {"cache_length": 1024, "prefill_lengths": [32, 128], "fuse_qkv": True, "fuse_gate_up": True}
"""A cache that just fits the benchmark, and a prefill for each depth. `enable_dynamic_shape` fails on this model."""
_EXPORT = (
    "import json, sys; from litert_torch.generative.export_hf.export import export; "
    "export(sys.argv[1], sys.argv[2], **json.loads(sys.argv[3]))"
)


def timed(model: str) -> dict[str, float]:
    """Tokens per second of CPU time, measured in this process."""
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
            figures[f"prefill of {depth}, tokens/s"] = counts.last_prefill_token_count / (middle - start)
            figures[f"decode at {depth}, tokens/s"] = counts.last_decode_token_count / (end - middle)
    return figures | {"peak memory, MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3}


def models(folder: Path, peer: str) -> tuple[Path, Path]:
    ours, theirs = folder / "ours.litertlm", folder / "peer/model.litertlm"
    if not (ours.exists() and theirs.exists()):
        example = runpy.run_path(str(Path(__file__).parents[1] / "examples/guides/chat_model.py"))
        source = example["download"](example["NAME"])
    if not ours.exists():
        (artifact := folder / "step.jaxexport").write_bytes(example["export"](source).serialize())
        flags = "--format", "litertlm", "--backend", "direct", "--quantize", "int8_weights"
        subprocess.run(convert_command(artifact, ours, *flags, "--weights", source, "--tokenizer", source), check=True)
    if not theirs.exists():
        subprocess.run([peer, "-c", _EXPORT, source, theirs.parent, json.dumps(PEER_OPTIONS)], check=True)
    return ours, theirs


def benchmark(paths: tuple[Path, Path]) -> None:
    """Runs are interleaved, each in its own process, and each figure is the median."""
    commands = [[sys.executable, __file__, "--time", path] for path in paths]
    rounds = [
        [json.loads(subprocess.check_output(x, stderr=subprocess.DEVNULL)) for x in commands] for _ in range(ROUNDS)
    ]
    print("| | jax2tflite | litert-torch | Ratio |\n| --- | --- | --- | --- |")
    for name in rounds[0][0]:
        ours, theirs = (sorted(each[side][name] for each in rounds)[ROUNDS // 2] for side in (0, 1))
        print(f"| {name.capitalize()} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |".replace(", mb", ", MB"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default=sys.executable)
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/jax2tflite-benchmarks/chat")
    parser.add_argument("--time", help="only time this model")
    given = parser.parse_args()
    if given.time:
        print(json.dumps(timed(given.time)))
    else:
        given.folder.mkdir(parents=True, exist_ok=True)
        benchmark(models(given.folder, given.peer))
