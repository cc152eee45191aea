"""The examples that the docs walk through. Each asserts for itself that the model follows JAX."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tools import docs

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
    assert (ROOT / "docs/coverage.md").read_text() == docs.coverage() + "\n", "run `make docs`"


def test_the_architectures_examples_are_the_projects_own_code():
    source = "".join(path.read_text() for path in (ROOT / "emitter").rglob("*.py"))
    adding = (ROOT / "docs/architecture.md").read_text().partition("## Adding to it")[2]
    lines = [line.strip() for block in adding.split("```")[1::2] for line in block.splitlines()[1:]]
    assert len(lines) > 10 and [line for line in lines if line not in source] == []
