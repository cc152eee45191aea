"""The examples that the docs walk through. Each asserts for itself that the model matches JAX."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from tests.emitter.language import tiny
from tests.service.harness import cli
from tests.support import rand

ROOT = Path(__file__).parents[1]


def output_of(script, folder, *arguments):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, ROOT / "examples/guides" / f"{script}.py", *arguments]
    run = subprocess.run(command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.mark.parametrize(
    ("script", "printed"), [("flax_checkpoint", "classes:"), ("training", "loss:"), ("streaming", "steps:")]
)
def test_guide(script, printed, tmp_path):
    assert printed in output_of(script, tmp_path)


def test_the_release_example_on_a_small_distilbert(tmp_path):
    project = shutil.copytree(ROOT / "examples/release", tmp_path / "project")
    assert (project / "jax2tflite.toml").read_text() in (ROOT / "docs/releases.md").read_text("utf-8")
    layer, dense = (
        "distilbert.transformer.layer.0",
        [*(f"attention.{x}_lin" for x in ("q", "k", "v", "out")), "ffn.lin1", "ffn.lin2"],
    )
    layers = {**{f"{layer}.{x}": (16, 16) for x in dense}, "pre_classifier": (16, 16), "classifier": (2, 16)}
    norms = (f"{layer}.sa_layer_norm", f"{layer}.output_layer_norm", "distilbert.embeddings.LayerNorm")
    arrays = {f"distilbert.embeddings.{x}_embeddings.weight": rand(32, 16) for x in ("word", "position")}
    for seed, (name, shape) in enumerate((layers | dict.fromkeys(norms, (16,))).items()):
        arrays |= {f"{name}.weight": rand(*shape, seed=seed) / 4, f"{name}.bias": rand(shape[0], seed=seed) / 8}
    save_file(arrays, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"n_layers": 1, "n_heads": 2}')
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\nfilm\na\ndull\nand\n")
    output_of("../release/export", project, tmp_path)
    output_of("../release/retrain", project)
    assert (result := cli("build", "--no-baseline", "*/web", cwd=project)).returncode == 0, result.stderr


def test_the_loop_on_a_small_gpt2(tmp_path):
    folder = tiny.write_tokenizer(tmp_path / "gpt2")
    dense = {"attn.c_attn": (16, 48), "attn.c_proj": (16, 16), "mlp.c_fc": (16, 32), "mlp.c_proj": (32, 16)}
    layers = {f"h.0.{name}": shape for name, shape in dense.items()} | dict.fromkeys(
        ("h.0.ln_1", "h.0.ln_2", "ln_f"), (16,)
    )
    arrays = {"wte.weight": rand(tiny.VOCABULARY, 16), "wpe.weight": rand(128, 16)}
    for name, shape in layers.items():
        arrays |= {f"{name}.weight": rand(*shape) / 2, f"{name}.bias": rand(shape[-1], seed=1) / 8}
    save_file(arrays, folder / "model.safetensors")
    (folder / "config.json").write_text('{"n_layer": 1, "n_head": 2, "n_embd": 16}')
    assert "text: The capital of France is" in output_of("language_model", tmp_path, folder)
