"""The examples that the docs walk through. Each asserts for itself that the model follows JAX."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from jax2tflite.emitter.lowering import coverage

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("script", "printed"), [("flax_checkpoint", "classes:"), ("language_model", "tokens:"), ("training", "loss:")]
)
def test_guide(script, printed, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, ROOT / "examples/guides" / f"{script}.py"]
    run = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert printed in run.stdout


def test_the_coverage_page_is_current():
    assert (ROOT / "docs/coverage.md").read_text() == coverage.page() + "\n", "run `make docs`"
