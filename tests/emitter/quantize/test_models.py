"""Quantized files, run in the interpreter beside JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from jax2tflite import emitter
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import InvalidOption, InvalidSamples
from tests.emitter.quantize.models import Subject, cnn, conv, decibels, language_model, weight
from tests.support import BACKENDS, BUILTINS, export, rand

# The least signal-to-noise ratio, the most that the weights may keep of their size, and the oldest runtime.
MODES = {
    "float16": (60, 0.53, (2, 14)),
    "int8_weights": (30, 0.31, (2, 14)),
    "int4_weights": (15, 0.28, (2, 21)),
    "int8": (24, 0.28, (2, 14)),
    "int16x8": (32, 0.3, (2, 14)),
}
EVERY_WAY = [(mode, "direct") for mode in MODES] + [("int8_weights", "tf"), ("int8", "tf")]


def metadata(model):
    return {each.name: bytes(model.unpacked.buffers[each.buffer].data) for each in model.unpacked.metadata}


def versions(model):
    return {BUILTINS[code.builtinCode]: code.version for code in model.unpacked.operatorCodes}


@pytest.mark.parametrize("subject", [cnn, language_model])
@pytest.mark.parametrize(("mode", "backend"), EVERY_WAY)
def test_a_model_shrinks_and_keeps_its_results(subject, mode, backend):
    model, report = subject().model(quantize=mode, backend=backend)
    least_snr, share, newest = MODES[mode]
    assert subject().snr(model) > least_snr
    assert sum(report.quantization.weight_bytes.values()) < share * report.quantization.float_weight_bytes
    assert all("too small" in x.reason for x in report.quantization.float_weights)
    assert tuple(map(int, report.model.oldest_runtime.split(".")[:2])) <= newest
    assert metadata(model)[b"min_runtime_version"].rstrip(b"\0").decode() == report.model.oldest_runtime or (
        report.model.oldest_runtime == "2.7.0"  # for its signature, which the entry does not count
    )


@pytest.mark.parametrize("mode", ["int8_weights", "int8"])
def test_the_signature_the_order_and_the_alignment_stay(mode):
    def ports(model):
        interpreter = Interpreter(model_content=model.content)
        details = interpreter.get_input_details() + interpreter.get_output_details()
        return interpreter.get_signature_list(), [(x["name"], x["dtype"], list(x["shape_signature"])) for x in details]

    model, _ = language_model().model(quantize=mode)
    original, _ = language_model().model()
    assert ports(model) == ports(original)
    assert metadata(model).keys() == metadata(original).keys()
    root, start = schema.Model.GetRootAs(model.content), np.frombuffer(model.content, np.uint8).ctypes.data
    buffers = [root.Buffers(i) for i in range(root.BuffersLength())]
    assert {(each.DataAsNumpy().ctypes.data - start) % 16 for each in buffers if each.DataLength()} == {0}


@pytest.mark.parametrize(("mode", "backend"), [way for way in EVERY_WAY if way[0] not in ("float16", "int4_weights")])
def test_tied_embeddings_and_the_weights_of_a_loop_are_stored_once(mode, backend):
    _, report = language_model().model(quantize=mode, backend=backend)
    assert report.quantization.weight_bytes["int8"] == 200 * 64 + 3 * 64 * 64 + 64 * 64


def test_signatures_share_their_weights_and_each_is_calibrated(tmp_path):
    weights = rand(64, 32)
    functions = {"plain": lambda x: x @ weights, "loud": lambda y: jnp.tanh(y @ weights)}
    inputs = {"plain": {"x": rand(4, 64)}, "loud": {"y": rand(3, 64) / 8}}
    for name, function in functions.items():
        (tmp_path / name).write_bytes(export(function, *inputs[name].values()))
        np.savez(tmp_path / f"{name}.npz", **inputs[name])
    arguments = {name: tmp_path / name for name in functions}, tmp_path / "model"
    options = Options(backend="direct", parity="off", quantize="int8")

    report = emitter.convert(*arguments, options, samples=sorted(tmp_path.glob("*.npz")))
    assert report.quantization.weight_bytes["int8"] == weights.size
    for name, function in functions.items():
        got = Interpreter(str(tmp_path / "model")).get_signature_runner(name)(**inputs[name])["output_0"]
        assert decibels(got, np.asarray(function(**inputs[name]))) > 30
    with pytest.raises(InvalidSamples, match="there are none for loud"):
        emitter.convert(*arguments, options, samples=[tmp_path / "plain.npz"])


def test_op_versions_are_those_of_the_quantized_kernels():
    assert versions(cnn().model(quantize="int8")[0]).items() >= {"CONV_2D": 3, "ADD": 2, "DEQUANTIZE": 2}.items()
    assert versions(cnn().model(quantize="int16x8")[0]).items() >= {"FULLY_CONNECTED": 7, "QUANTIZE": 2}.items()
    assert versions(cnn().model(quantize="int8_weights")[0]).items() >= {"FULLY_CONNECTED": 9, "CONV_2D": 5}.items()
    model, report = cnn().model(samples=[], quantize="int8_weights", target="litert")
    assert (versions(model)["FULLY_CONNECTED"], report.model.oldest_runtime) == (12, "2.17.0")
    assert model.counts["MUL"] == cnn().model()[0].counts["MUL"]
    assert cnn().snr(model) > 30


@pytest.mark.parametrize("backend", BACKENDS)
def test_with_integer_ports_no_tensor_is_float(backend):
    model, report = cnn().model(quantize="int8", quantize_io="integer", backend=backend)
    graph = model.unpacked.subgraphs[0]
    used = {i for op in graph.operators for i in (*op.inputs, *op.outputs) if i >= 0}
    assert {graph.tensors[i].type for i in used} == {schema.TensorType.INT8, schema.TensorType.INT32}
    assert not report.quantization.float_ops

    (image,), (first, last) = cnn().samples[0], (graph.tensors[i].quantization for i in (*graph.inputs, *graph.outputs))
    (stored,) = model(np.clip(np.rint(image / first.scale) + first.zeroPoint, -128, 127).astype(np.int8))
    got = ((stored - last.zeroPoint) * last.scale).astype(np.float32)
    assert decibels(got, np.asarray(cnn().function(image)["logits"])) > 24


def test_results_that_are_also_read_or_repeated_or_inputs():
    weights = rand(8, 8)

    def function(x, unused, count):
        hidden = x @ weights
        return hidden, x, jnp.sin(hidden), hidden, count + 1, hidden * 3

    subject = Subject(function, (rand(4, 8), rand(2), np.int32([1])))
    assert subject.snr(subject.model(quantize="int8")[0]) > 20
    _, report = subject.convert(quantize="int8", quantize_io="integer", parity="report")
    assert report.verdict == "pass", report.summary


def test_calibration_covers_every_sample_in_any_order():
    subject = Subject(lambda x: x * 2 + 1, (rand(256) * 30,), (rand(256),))
    forwards, _ = subject.model(quantize="int8")
    assert forwards.content == subject.convert(subject.samples[::-1], quantize="int8")[0]
    assert forwards.content == subject.convert([(np.stack([x for (x,) in subject.samples]),)], quantize="int8")[0]
    want = subject.samples[0][0] * 2 + 1
    assert np.abs(forwards(*subject.samples[0])[0] - want).max() < 3 * np.ptp(want) / 255  # so nothing was clipped


@pytest.mark.parametrize("mode", ["int8", "int16x8"])
def test_a_channel_with_no_weights_keeps_its_bias(mode):
    weights, bias = rand(16, 4) * np.float32([1, 0, 1e-9, 1]), np.float32([1, 5, -5, 1])
    subject = Subject(lambda x: x @ weights + bias, (rand(32, 16),))
    (got,) = subject.model(quantize=mode)[0](*subject.samples[0])
    np.testing.assert_allclose(got[:, 1:3], np.broadcast_to(bias[1:3], (32, 2)), atol=0.1)


def test_a_mask_that_reaches_an_output_stays_in_float_and_is_listed():
    weights = rand(16, 8) / 4
    subject = Subject(lambda x, keep: jnp.where(keep, x @ weights, -1e9), (rand(8, 16), rand(8, 8) > -1))
    (got,), report = (both := subject.model(quantize="int8"))[0](*subject.samples[0]), both[1]
    np.testing.assert_allclose(got, subject.function(*subject.samples[0]), atol=0.1)
    assert [(x.op, "1e+09" in x.reason) for x in report.quantization.float_ops] == [("SELECT_V2", True)]


def test_a_large_model_for_a_cpu_keeps_its_norm_in_float():
    first, second = rand(512, 512), rand(512, 8)
    subject = Subject(lambda x: jax.nn.standardize(x @ first, algorithm="stable") @ second, (rand(256, 512),))
    model, report = subject.model(quantize="int8")
    assert subject.snr(model) > 30 and "RSQRT" in {x.op for x in report.quantization.float_ops}
    assert not subject.model(quantize="int8", quantize_io="integer")[1].quantization.float_ops


@pytest.mark.slow
def test_a_large_transformer_for_a_cpu_has_no_conversions_between_its_layers():
    def block(x):
        y = jax.nn.standardize(x)
        q, k, v = (y @ weight(256, 256, seed=seed) for seed in range(3))
        x += jax.nn.softmax(q @ k.T / 16) @ v
        return x + jax.nn.gelu(jax.nn.standardize(x) @ weight(256, 512)) @ weight(512, 256)

    subject = Subject(block, (rand(128, 256),))
    model, _ = subject.model(quantize="int8")
    assert subject.snr(model) > 30 and not {"QUANTIZE", "DEQUANTIZE"} & set(model.ops)


@pytest.mark.slow
def test_a_large_cnn_for_a_cpu_is_one_run_of_integer_layers():
    def network(x):
        for seed in range(4):
            x = jax.nn.relu(conv(x, weight(3, 3, 32, 32, seed=seed)))
        return x

    model, report = Subject(network, (rand(1, 48, 48, 32),)).model(quantize="int8")
    assert not report.quantization.float_ops and model.counts["QUANTIZE"] == 1


@pytest.mark.parametrize(("shape", "axis"), [((2048,), 0), ((32, 64), 1), ((8, 16, 8), 1)])
def test_tables_of_any_rank_along_any_axis(shape, axis):
    table = rand(*shape)
    subject = Subject(lambda i: jnp.take(table, i, axis, mode="clip"), (np.int32([[1, 7, 3], [0, 2, 9]]),))
    model, report = subject.model(quantize="int8_weights")
    assert subject.snr(model) > 30
    assert report.quantization.weight_bytes["int8"] == table.size


def test_weights_that_float16_cannot_hold_are_listed():
    weights = rand(32, 32) * 1e5
    subject = Subject(lambda x: x @ weights, (rand(2, 32),))
    model, report = subject.model(quantize="float16")
    assert subject.snr(model) > 100
    (left,) = report.quantization.float_weights
    assert (left.shape, left.source.file, "reach" in left.reason) == ([32, 32], __file__, True)


def test_small_layers_and_those_kept_in_float16_are_listed():
    first, second, small = rand(64, 64), rand(64, 32), rand(32, 4)

    def function(x):
        with jax.named_scope("first"):
            x = jnp.tanh(x @ first)
        return jnp.tanh(x @ second) @ small

    subject = Subject(function, (rand(2, 64),))
    _, report = subject.model(quantize="int4_weights", quantize_recipe='{"first": "float16"}')
    (half, left) = report.quantization.float_weights
    assert (half.shape, "float16" in half.reason, left.shape, "small" in left.reason) == ([64, 64], True, [4, 32], True)


@pytest.mark.parametrize(("mode", "backend"), [("float16", "direct"), ("int8", "direct"), ("int8_weights", "tf")])
def test_layers_are_left_out_by_name(mode, backend):
    model, report = cnn().model(quantize=mode, backend=backend, quantize_skip="Dense_0, Network/ConvTr*")
    skipped = [x for x in report.quantization.float_weights if "too small" not in x.reason]
    assert {x.source.name.split("/")[-2] for x in skipped} == {"Dense_0", "ConvTranspose_0"}
    assert cnn().snr(model) > 24


def test_a_name_that_matches_nothing_is_refused_with_those_that_would():
    with pytest.raises(InvalidOption, match=r"names 'Dense'.*Network/Dense_1/dot_general"):
        cnn().convert(quantize="int8_weights", quantize_skip="Dense")


def test_calibration_is_refused_without_samples():
    with pytest.raises(InvalidSamples, match="calibrated on samples"):
        cnn().convert([], quantize="int16x8")


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"quantize": "float16", "quantize_io": "integer"}, "`quantize_io` has no effect"),
        ({"min_snr": 20, "quantize_skip": "head"}, "`quantize_skip` has no effect.*`min_snr` has no effect"),
        ({"quantize": "int8", "rtol": 0.1}, "`min_snr` takes its place"),
        ({"quantize": "int8_weights", "target": "micro"}, "Pass quantize=none, int8 or int16x8"),
        ({"quantize": "int16x8", "target": "gpu"}, "does not take quantize=int16x8"),
        ({"max_kl": 0.1}, "`max_kl` has no effect"),
        ({"quantize": "auto", "quantize_recipe": '{"head": "int3"}'}, "int4, int8, float16 or float32"),
        ({"cpu_fallback": True}, "without target=gpu"),
        ({"format": "c_header", "c_name": "x[];"}, "C identifier"),
    ],
)
def test_options_that_make_no_sense(given, complaint):
    with pytest.raises(InvalidOption, match=complaint):
        Options.parse(given)


@pytest.mark.parametrize("samples", [None, []], ids=["calibrated", "without samples"])
@pytest.mark.parametrize("rows", [1, 5, 40])
def test_for_latency_int4_has_a_scale_for_each_channel(rows, samples):
    """The check also runs the builtin kernel, which overflows on -8."""
    first, second, bias = weight(64, 96) * np.geomspace(0.1, 1, 96), weight(96, 50, seed=1), rand(96)
    subject = Subject(lambda x: jax.nn.relu(x @ first + bias) @ second, *((rand(rows, 64, seed=x),) for x in range(3)))
    options = {"quantize": "int4_weights", "optimize_for": "latency", "min_top1": 0}
    model, report = subject.model(samples=samples, parity="enforce", **options)
    stored = [x for x in model.unpacked.subgraphs[0].tensors if x.type == schema.TensorType.INT4]
    assert [len(x.quantization.scale) for x in stored] == [96, 50]
    assert subject.snr(model) > 14
    assert report.verdict == "pass"
