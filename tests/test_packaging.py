"""The wheel, unpacked away from the checkout, as seen from a user's own folder."""

import os
import platform
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
ARTIFACT = ROOT / "examples/classifier.jaxexport"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def run(code, folder, site):
    environment = {**os.environ, "PYTHONPATH": str(site)}
    return subprocess.check_output([sys.executable, "-c", code], cwd=folder, env=environment, text=True).strip()


def test_the_wheel_holds_each_source_file_once(installed):
    def files(folder):
        return {x.relative_to(folder) for x in folder.rglob("*") if x.is_file() and "__pycache__" not in x.parts}

    for part in ("emitter", "schemas", "service"):
        assert files(installed / "jax2tflite" / part) == files(ROOT / part)


def test_the_wheel_holds_one_top_level_name(installed):
    assert [path.name for path in installed.iterdir() if path.suffix != ".dist-info"] == ["jax2tflite"]


def test_a_flax_module_takes_four_lines_beside_a_users_own_modules(installed, tmp_path):
    for name in ("emitter", "schemas", "service"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('mine')")
    code = """
import jax2tflite, numpy as np; from flax import nnx
module, x = nnx.Linear(4, 3, rngs=nnx.Rngs(0)), np.ones((2, 4), "float32")
model = jax2tflite.convert(module, x, backend="direct")
print(model.report.verdict, np.allclose(model(x), module(x)), jax2tflite.__file__)
"""
    assert run(code, tmp_path, installed) == f"pass True {installed / 'jax2tflite/__init__.py'}"
    assert (installed / "jax2tflite/py.typed").exists()


def test_pip_would_take_every_pin():
    """uv, which makes the pins, ignores an upper bound on the version of Python. pip does not."""
    pins = dict(line.split("==") for line in (ROOT / "requirements.txt").read_text().splitlines())
    for package in metadata.distributions():
        if (name := canonicalize_name(package.name)) in pins:
            assert package.version == pins[name], f"{name}: run `make install`"
            assert platform.python_version() in SpecifierSet(package.metadata.get("Requires-Python", "")), name


def test_a_checkout_without_symbolic_links_imports(tmp_path):
    """As git makes one on Windows, where each link is a file that holds its target."""
    for part in ("emitter", "schemas"):
        shutil.copytree(ROOT / part, tmp_path / part)
    (tmp_path / "jax2tflite").mkdir()
    shutil.copy(ROOT / "jax2tflite/__init__.py", tmp_path / "jax2tflite")
    for part in ("emitter", "schemas", "service"):
        (tmp_path / "jax2tflite" / part).write_text(f"../{part}")
    found = run("import jax2tflite.schemas.options as x; print(x.__file__)", tmp_path, tmp_path)
    assert Path(found) == tmp_path / "schemas/options.py"
