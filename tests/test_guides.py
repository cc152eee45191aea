"""The examples that the docs walk through. Each asserts for itself that the model matches JAX."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from tests.emitter.language import tiny
from tests.support import rand

ROOT = Path(__file__).parents[1]


def output_of(script, folder, *arguments):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, ROOT / "examples/guides" / f"{script}.py", *arguments]
    run = subprocess.run(command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.mark.parametrize(("script", "printed"), [("flax_checkpoint", "classes:"), ("training", "loss:")])
def test_guide(script, printed, tmp_path):
    assert printed in output_of(script, tmp_path)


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
