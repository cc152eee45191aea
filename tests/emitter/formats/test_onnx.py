"""What is particular to ONNX. `test_rewrites.py` and `test_models.py` run the ops that all plain formats share."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax

from jax2tflite.schemas import InvalidOption, Unsupported
from tests.emitter.formats.support import Converted, check
from tests.support import export, rand


def test_sorting_and_random_numbers(tmp_path):
    def sample(x, seed):
        key, (values, indices) = jax.random.key(seed), lax.top_k(x, 3)
        return {
            "sorted": jnp.sort(x),
            "order": jnp.argsort(x),
            "values": values,
            "indices": indices,
            "bits": jax.random.bits(key, (5,)),
            "normal": jax.random.normal(key, (5,)),
            "counts": jax.random.multinomial(key, 20.0, abs(x[0, :3]) / abs(x[0, :3]).sum()),
        }

    samples = ({"x": np.round(rand(n, 9) + 3), "seed": np.int32(n)} for n in (2, 5))  # with ties
    check(tmp_path, "onnx", sample, *samples, shapes={"x": "b, 9"})


def test_windows_of_any_length(tmp_path):
    def windows(x):
        layout, pool = ("NWC", "WIO", "NWC"), ((1, 3, 1), (1, 2, 1), "SAME")
        total, count = (lax.reduce_window(each, 0.0, lax.add, *pool) for each in (x, jnp.ones_like(x)))
        return {
            "strided": lax.conv_general_dilated(x, rand(3, 2, 4), (2,), "SAME", dimension_numbers=layout),
            "causal": lax.conv_general_dilated(x, rand(3, 2, 4), (1,), [(4, 0)], None, (2,), layout),
            "transposed": lax.conv_transpose(x, rand(4, 2, 3), (2,), "SAME"),
            "greatest": lax.reduce_window(x, -jnp.inf, lax.max, *pool),
            "of_zeros": lax.reduce_window(jnp.pad(x, ((0, 0), (1, 1), (0, 0))), -jnp.inf, lax.max, *pool[:2], "VALID"),
            "mean": total / count,
            "running": lax.scan(lambda h, row: (h / 2 + row, h), x[0, 0], x[0])[1],
        }

    check(tmp_path, "onnx", windows, *({"x": rand(2, n, 2) - 2} for n in (8, 7, 1)), shapes={"x": "b, t, 2"})


def test_what_onnx_runtime_computes_in_its_own_way(tmp_path):
    def edges(x, y, n):
        return {
            "angle": jnp.arctan2(x[:, None], x),
            "log_of_a_gate": jnp.log(jax.nn.sigmoid(y) * 2),
            "sign_of_zero": jnp.sign(1 / jnp.where(y < 0, x, -x)),
            "wrapped": n.sum(),
            "bytes": lax.bitcast_convert_type(n, jnp.uint8),
            "words": lax.bitcast_convert_type(n.astype(jnp.int16).reshape(2, 2), jnp.int32),
            "padded": lax.reduce_window(jnp.pad(y.reshape(1, 2, 3, 1), [(0, 0), (1, 1), (1, 1), (0, 0)]), *MAX_POOL),
        }

    x, y = np.float32([-0.0, 0, 1, -1, -3, 1e-20]), np.float32([-30, -20, -1, -2, -5, 30])
    check(tmp_path, "onnx", edges, {"x": x, "y": y, "n": np.int32([2**31 - 1, 2**31 - 5, -7, 12345])})


MAX_POOL = (-jnp.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "VALID")


def test_the_command_checks_it_in_onnx_runtime_and_gives_the_same_bytes(tmp_path):
    artifact = export(lambda x: {"x": jnp.sort(x @ rand(3, 4))}, rand(2, 3), shapes=["batch, 3"])
    (tmp_path / "f.jaxexport").write_bytes(artifact)
    command = [Path(sys.executable).with_name("jax2tflite"), "convert", "f.jaxexport", "--format", "onnx"]
    run = subprocess.run([*command, "-o", "f.onnx", "--report", "r.json"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    report = json.loads((tmp_path / "r.json").read_bytes())
    assert (report["verdict"], report["backend"], [*report["runtimes"]]) == ("pass", "direct", ["onnxruntime"])
    assert (tmp_path / "f.onnx").read_bytes() == Converted(tmp_path, artifact, "onnx").file.read_bytes()
    model = onnx.load(tmp_path / "f.onnx")
    ports = [(x.name, x.type.tensor_type.shape.dim[0].dim_param) for x in (*model.graph.input, *model.graph.output)]
    assert (ports, [x.key for x in model.metadata_props]) == ([("x", "batch"), ("x_0", "batch")], ["jax2tflite"])


def test_a_wrong_operator_fails_the_check(tmp_path, monkeypatch):
    from jax2tflite.emitter.formats.onnx import operators

    monkeypatch.setitem(operators._SAME_OPERANDS, operators.ops.Tanh, "Sin")
    assert Converted(tmp_path, export(jnp.tanh, rand(4)), "onnx", parity="report").report.verdict == "fail"


def test_refusals(tmp_path, monkeypatch):
    artifact = export(jnp.sin, rand(4))
    with pytest.raises(Unsupported, match=r"test_onnx.py:\d+.*no complex tensors"):
        Converted(tmp_path, export(lambda x: lax.complex(x, -x), rand(4)), "onnx")
    with pytest.raises(InvalidOption, match="one at a time"):
        Converted(tmp_path, {"a": artifact, "b": artifact}, "onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(InvalidOption, match=r"jax2tflite\[onnx\]"):
        Converted(tmp_path, artifact, "onnx")
