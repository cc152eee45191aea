import os

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax2tflite.emitter.targets.gpu import TARGET
from jax2tflite.emitter.targets.gpu.runtime import LAVAPIPE
from jax2tflite.schemas import Report, Unsupported
from tests.emitter.quantize.models import Subject
from tests.emitter.targets.test_targets import WEIGHTS, attention
from tests.service.harness import cli
from tests.support import BACKENDS, check, export, rand

NHWC = ("NHWC", "HWIO", "NHWC")
PIXELS = np.uint8(np.abs(rand(2, 4, 5, 4)) * 997 % 256)
PACKED = np.int8(rand(6, 3000) * 20)


def what_it_gets_wrong(x, pixels, ids):
    row, image = x[0, 0], pixels / 255
    features = lax.conv_general_dilated(image, rand(1, 1, 4, 4), (1, 1), "SAME", dimension_numbers=NHWC)
    return {
        "vector": row + WEIGHTS[0],
        "spread": x[:1] * rand(2, 4, 1),
        "pools": (nn.avg_pool(image, (3, 3), padding="SAME"), nn.max_pool(image - 1e5, (2, 2), padding="SAME")),
        "padded": (jnp.pad(x, ((0, 0), (2, 0), (1, 0)), constant_values=7), jnp.pad(ids, 1, constant_values=3)),
        "cumsum": (lax.cumsum(x, 1, reverse=True), jnp.cumsum(ids)),
        "transposed": lax.conv_transpose(image, rand(3, 3, 4, 3), (2, 2), "SAME"),
        "groups": lax.conv_general_dilated(image, rand(1, 1, 2, 6), (1, 1), "SAME", (1, 1), (1, 1), NHWC, 2),
        "read_twice": (features, features * rand(4), x[0, :, :4] @ x[0, :, :4]),
        "spare_lanes": jnp.log(x * x + 1e-3 * x[::-1] ** 2).sum(-1),
        "integers": (np.int32([5, 6, 7]) - ids, ids + (2**24 + 1)),
        "ties": (jnp.round(x).argmax(-1), (x - 1e6).argmin(1), jnp.argsort(jnp.round(row))),
        "power": x ** jnp.round(x[::-1]),
        "multiplier": lax.conv_general_dilated(image, x.reshape(2, 3, 1, 8), (1, 1), "SAME", None, None, NHWC, 4),
        "packed": row @ (jnp.asarray(PACKED).astype(np.float32) - np.linspace(0, 9, 3000, dtype=np.float32)),
        "update": lax.dynamic_update_slice(row, x[1, 1, :2], (ids[1],)),
    }


def what_it_lacks(x, pixels, ids):
    return {
        "attention": attention(x),
        "scores": jax.nn.log_softmax(x[..., ::-1]),
        "shuffled": (pixels / 255).reshape(2, 4, 5, 2, 2, 1).transpose(0, 1, 3, 2, 4, 5).reshape(2, 8, 10, 1),
        "every_other": jnp.concatenate([x > 0, x[::-1] > 1])[::3],
        "positions": jnp.arange(20_000) + ids[0],
        "tokens": jnp.asarray(WEIGHTS)[ids],
        "scatter": x[0, 0].at[ids].max(x[1, 0, :3]),
        "loop": lax.scan(lambda h, y: (jnp.tanh(h + y),) * 2, 0.0, x[0, :2].ravel()),
        "branch": lax.cond(ids[0] > 2, jnp.sin, jnp.ceil, x),
    }


def gpu_checks(report):
    return {check.runtime: check.status for check in report.checks if check.runtime.startswith("gpu")}


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_accelerator_takes_all_and_is_right(backend, lavapipe, monkeypatch):
    monkeypatch.setitem(vars(TARGET), "after_verdict", lambda *_: None)  # float16 would compile every shader again
    sample = rand(2, 4, 6), PIXELS, np.int32([4, 9, 4])
    subject = Subject(lambda *x: (what_it_gets_wrong(*x), what_it_lacks(*x)), sample)
    _, report = subject.convert(target="gpu", backend=backend, parity="report")
    assert report.verdict == "pass", report.summary
    assert gpu_checks(report)["gpu_float32"] == "pass"
    assert report.gpu.delegated_ops == report.gpu.ops == sum(report.model.ops.values())


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_long_run_of_elementwise_ops_binds_no_more_textures_than_a_driver_has(backend, lavapipe, monkeypatch):
    def function(x):
        shifted = again = x
        for i in range(50):
            shifted, again = jnp.tanh(shifted + rand(*x.shape, seed=i)), jnp.tanh(again) + x
        return shifted, again

    monkeypatch.setitem(vars(TARGET), "after_verdict", lambda *_: None)
    _, report = Subject(function, (rand(1, 2, 3, 4),)).convert(target="gpu", backend=backend, parity="report")
    assert gpu_checks(report)["gpu_float32"] == "pass", report.summary
    assert report.gpu.delegated_ops == report.gpu.ops


@pytest.mark.parametrize(("activation", "pools"), [(nn.silu, 2), (jnp.sin, 2), (nn.leaky_relu, 0)])
def test_a_max_pool_stays_where_its_numbers_cannot_be_very_low(activation, pools):
    def function(x):
        return nn.max_pool(nn.max_pool(activation(x @ rand(4, 4)), (3, 3), padding="SAME"), (2, 2))

    assert check(function, rand(1, 5, 5, 4), target="gpu", backend="direct").counts["MAX_POOL_2D"] == pools


def test_without_the_target_the_report_says_what_would_go_wrong():
    subject = Subject(lambda x: (x + WEIGHTS[0], jax.nn.log_softmax(x)), (rand(6),))
    _, report = subject.convert(parity="report")
    assert {"ADD", "LOG_SOFTMAX"} == {each.op for each in report.deployment.gpu_obstacles}


@pytest.mark.parametrize("mode", ["float16", "int8_weights", "int8"])
def test_a_quantized_model_runs_there(mode, lavapipe):
    def function(pixels):
        x = lax.conv_general_dilated(pixels / 128 - 1, rand(3, 3, 4, 32), (1, 1), "SAME", dimension_numbers=NHWC)
        return jnp.where(x >= 0, x, x * rand(32)) @ rand(32, 32)

    _, report = Subject(function, (PIXELS,)).convert(target="gpu", quantize=mode, parity="report")
    assert report.verdict == "pass", report.summary
    assert gpu_checks(report) == {"gpu_float32": "pass", "gpu_float16": "pass"}


def test_int8_weights_need_no_product_by_their_scales_and_int4_is_refused(lavapipe):
    subject = Subject(lambda x: x @ (rand(64, 32) * np.linspace(0.1, 3, 32, dtype=np.float32)), (rand(3, 64),))
    _, report = subject.convert(target="gpu", quantize="int8_weights", parity="report")
    assert gpu_checks(report)["gpu_float32"] == "pass" and report.gpu.delegated_ops == report.gpu.ops
    assert report.quantization.weight_bytes["int8"] and "MUL" not in report.model.ops
    with pytest.raises(Unsupported, match="aborts on int4"):
        Subject(lambda x: x @ rand(64, 64), (rand(32, 64),)).convert(target="gpu", quantize="int4_weights")


def test_the_line_that_overflows_float16_is_named(lavapipe):
    def function(x):
        squares = (x * 300) ** 2
        return x * lax.rsqrt(squares.max(-1, keepdims=True))

    _, report = Subject(function, (rand(2, 8),)).convert(target="gpu", parity="report")
    assert (report.verdict, gpu_checks(report)) == ("pass", {"gpu_float32": "pass", "gpu_float16": "fail"})
    line = function.__code__.co_firstlineno + 1
    assert [each.source.line for each in report.gpu.float16_overflows] == [line]
    assert f"{__file__}:{line}" in report.notes[-1]


def test_without_a_driver_the_report_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "none.json"))
    _, report = Subject(jnp.tanh, (rand(3),)).convert(target="gpu", parity="report")
    assert (report.verdict, report.gpu.adapter, gpu_checks(report)) == ("pass", None, {})
    assert report.summary.endswith("No GPU ran it.")
    assert LAVAPIPE in report.notes[0]


def test_the_command_reaches_the_driver_from_its_sandbox(lavapipe, tmp_path):
    (tmp_path / "f.jaxexport").write_bytes(export(jnp.tanh, rand(3)))
    arguments = (
        "convert",
        "f.jaxexport",
        "--target",
        "gpu",
        "--backend",
        "direct",
        "-o",
        "f.tflite",
        "--report",
        "f.json",
    )
    cli(*arguments, cwd=tmp_path, lavapipe=os.environ[LAVAPIPE])
    report = Report.model_validate_json((tmp_path / "f.json").read_text())
    assert gpu_checks(report) == {"gpu_float32": "pass", "gpu_float16": "pass"}, report.notes


def test_a_driver_that_crashes_is_not_called_missing(lavapipe, monkeypatch, tmp_path):
    """Mesa does so where it cannot make its files."""
    monkeypatch.setenv("XDG_RUNTIME_DIR", os.devnull)
    _, report = Subject(jnp.tanh, (rand(3),)).convert(target="gpu", parity="report")
    assert report.summary.endswith("No GPU ran it.")
    assert "its driver failed (crash: MESA" in report.notes[0]


def test_the_cpu_may_take_what_does_not_fit(lavapipe):
    def function(x):
        return jnp.tanh(lax.while_loop(lambda y: jnp.abs(y).sum() < 99, lambda y: y * 2, x @ WEIGHTS) / 99)[0, 0]

    _, report = Subject(function, (rand(3, 6),)).convert(target="gpu", cpu_fallback=True, parity="report")
    assert (report.verdict, gpu_checks(report)["gpu_float32"]) == ("pass", "pass"), report.summary
    assert report.notes[0].startswith(f"Left to the CPU: WHILE at {__file__}")
    assert 0 < report.gpu.delegated_ops < report.gpu.ops


def test_a_symbolic_batch_fits_and_a_computed_shape_does_not(lavapipe):
    def function(x):
        return jnp.tanh(x @ rand(64, 32))[:, 1:].sum(-1), x[0] * 2

    subject = Subject(function, (rand(3, 64),), (rand(5, 64),), shapes=("b, 64",))
    _, report = subject.convert(target="gpu", backend="tf", quantize="int8_weights", parity="report")
    assert (report.verdict, gpu_checks(report)["gpu_float32"]) == ("pass", "pass"), report.summary
    with pytest.raises(Unsupported, match="Pin symbolic dimensions"):
        Subject(lambda x: jnp.tile(x, len(x.T) * x.shape[0]), (rand(3, 6),), shapes=("b, 6",)).convert(
            target="gpu", cpu_fallback=True
        )


def test_a_fault_that_fixed_sizes_would_avoid_says_so():
    subject = Subject(lambda x: x.argmax(0), (rand(3, 6),), shapes=("b, 6",))
    with pytest.raises(Unsupported, match="or pin symbolic dimensions"):
        subject.convert(target="gpu")
    subject.convert(target="gpu", dims="b=3")
