"""Networks that Qwix has quantized, through its own providers."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix

from jax2tflite.schemas import InvalidSamples
from tests.emitter.quantize.models import Subject, weight
from tests.emitter.quantize.test_prequantized import fake, stored
from tests.support import rand

pytestmark = pytest.mark.slow
INTEGER = {"quantize": "int8", "quantize_io": "integer", "parity": "report", "samples": []}


class Perceptron(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(32)(nn.relu(nn.Dense(256)(x)))


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(16, (3, 3))(x))), (2, 2), (2, 2))
        x = x + nn.relu6(nn.Conv(16, (3, 3), feature_group_count=16)(x))
        x = nn.avg_pool(jnp.concatenate([x, nn.silu(nn.Conv(8, (1, 1))(x))], -1), (2, 2), (2, 2))
        x = jnp.mean(jnp.tanh(nn.Conv(32, (3, 3), 2)(x)), (1, 2))
        return jax.nn.softmax(nn.Dense(10)(nn.gelu(nn.Dense(64)(x))))


class Embedding(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        return nn.Dense(8)(nn.relu(nn.Dense(64)(nn.Embed(600, 32)(tokens))).mean(1))


INPUTS = {Perceptron: rand(4, 128), Convolutional: rand(1, 16, 16, 3), Embedding: np.int32([[5, 599, 0, 77]])}


@functools.cache
def trained(network=Perceptron, provider="conversion", per_tensor=False, **rule):
    """The subject, its variables, and the statistics that one batch gave."""
    model, x = network(), INPUTS[network]
    rules = [qwix.QuantizationRule(**{"weight_qtype": "int8", "act_qtype": "int8", **rule})]
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    seeds = itertools.count()

    def initial(like):
        drawn = weight(*like.shape, seed=next(seeds))
        return jnp.asarray(drawn if like.ndim > 1 else abs(drawn) / 2 + 0.1)

    variables = jax.tree.map(initial, shapes)
    training = qwix.quantize_model(model, qwix.OdmlQatProvider(rules, disable_per_channel_weights=per_tensor))
    _, state = jax.jit(functools.partial(training.apply, mutable="quant_stats"))(variables, x)
    if provider == "training":
        return Subject(lambda x: training.apply(variables | state, x), (x,)), variables, state
    converting = qwix.OdmlConversionProvider(
        rules, variables["params"], state.get("quant_stats", {}), disable_per_channel_weights=per_tensor
    )
    return Subject(lambda x: qwix.quantize_model(model, converting).apply(variables, x), (x,)), variables, state


def has_floats(model):
    graph = model.unpacked.subgraphs[0]
    return any(graph.tensors[i].type == 0 for op in graph.operators for i in (*op.inputs, *op.outputs))


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({}, 127.5), ({"provider": "training"}, 127.5), ({"per_tensor": True}, 127.5), ({"weight_qtype": "int4"}, 7.5)],
    ids=["per channel", "as trained", "per tensor", "int4"],
)
def test_the_model_has_the_trained_scales_and_integers(settings, steps):
    subject, variables, state = trained(**settings)
    model, report = subject.model(**INTEGER, min_snr=35)
    assert (report.verdict, model.ops) == ("pass", ["FULLY_CONNECTED"] * 2)
    seen = state["quant_stats"]["Dense_1"]["dot_general0_lhs"]
    scale = float(((seen["sum_of_max"] - seen["sum_of_min"]) / seen["count"] / 255).item())
    assert report.signatures[0].inputs[0].scale == pytest.approx(scale)
    kernel = np.asarray(variables["params"]["Dense_1"]["kernel"])
    wanted = np.rint(kernel / (abs(kernel).max(None if "per_tensor" in settings else 0) / np.float32(steps)))
    np.testing.assert_array_equal(stored(model, (256, 128)), wanted.T.clip(-127, int(steps)))


@pytest.mark.parametrize(("method", "backend"), [("absmax", "direct"), ("minmax", "direct"), ("minmax", "tf")])
def test_16_bit_activations_stay_16_bits(method, backend):
    subject, *_ = trained(act_qtype="int16", act_calibration_method=method)
    model, report = subject.model(**INTEGER, backend=backend, min_snr=50)
    assert report.verdict == "pass", report.summary
    assert not has_floats(model)
    assert report.quantization.mode == "int16x8"


@pytest.mark.parametrize("options", [{}, {"backend": "tf"}, {"target": "micro"}], ids=str)
def test_a_convolutional_network_has_no_float_op_and_needs_no_samples(options):
    model, report = trained(Convolutional)[0].model(**INTEGER, **options, min_snr=25)
    assert report.verdict == "pass", report.summary
    assert not has_floats(model)


def test_a_table_has_the_range_of_its_rows():
    model, report = trained(Embedding)[0].model(**INTEGER, min_snr=30)
    assert report.verdict == "pass", report.summary
    assert not has_floats(model)


def test_a_layer_that_training_left_out_is_named_and_samples_supply_its_range():
    subject, *_ = trained(module_path="Dense_1")
    with pytest.raises(InvalidSamples, match=r"no range for the result of FULLY_CONNECTED at .*Dense_"):
        subject.model(**INTEGER)
    model, report = subject.model(**INTEGER | {"samples": None})
    assert (report.verdict, model.ops) == ("pass", ["FULLY_CONNECTED"] * 2)


def test_an_op_between_layers_that_lacks_a_range_stays_in_float_as_in_training():
    subject = Subject(lambda x, y: fake((fake(x, 0.03) * fake(y, 0.03)).sum(-1), 0.1), (rand(9, 8), rand(9, 8, seed=1)))
    _, report = subject.model(**INTEGER, min_snr=40)
    assert report.verdict == "pass", report.summary
    assert "Training gave one of its tensors no range" in report.quantization.float_ops[0].reason


def test_quantized_weights_alone_stay_integers_in_a_float_model():
    model, report = trained(act_qtype=None)[0].model(parity="report")
    assert (report.verdict, "CAST" in model.ops) == ("pass", False)
    assert report.model.size < 128 * 256 + 4 * 256 * 32 + 8000


def test_post_training_quantization_multiplies_in_int8():
    model, x = Perceptron(), rand(4, 128)
    quantized = qwix.quantize_model(
        model, qwix.PtqProvider([qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")])
    )
    params = qwix.quantize_params(
        trained()[1]["params"], jax.eval_shape(quantized.init, jax.random.key(0), x)["params"]
    )
    subject = Subject(lambda x: quantized.apply({"params": params}, x), (x,))
    converted, _ = subject.model()
    assert (converted.counts["FULLY_CONNECTED"], converted.counts["ROUND"]) == (2, 0)
    assert subject.snr(converted) > 33
