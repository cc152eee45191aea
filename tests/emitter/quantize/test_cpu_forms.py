"""The forms that keep a quantized model on XNNPACK's fast kernels."""

import flax.linen as nn
import jax
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.emitter.quantize.models import Subject, conv, weight
from tests.support import BUILTINS, rand


def first_layer(image, window, strides, padding="SAME", shapes=None):
    def layer(x):
        filters = weight(*window, image[-1], 64)
        return jax.lax.conv_general_dilated(x, filters, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))

    return Subject(layer, *((rand(*image, seed=seed),) for seed in range(2)), shapes=shapes)


def filters_of(model):
    (graph,), codes = model.unpacked.subgraphs, model.unpacked.operatorCodes
    layer = next(op for op in graph.operators if BUILTINS[codes[op.opcodeIndex].builtinCode] == "CONV_2D")
    return graph.tensors[layer.inputs[1]]


@pytest.mark.parametrize(
    ("image", "window", "strides", "padding", "shapes"),
    [
        ((1, 32, 45, 3), (7, 7), (2, 2), "SAME", None),
        ((1, 32, 46, 3), (3, 3), (1, 1), "VALID", None),
        ((2, 49, 40, 1), (10, 4), (2, 2), ((1, 0), (3, 2)), ("b, 49, 40, 1",)),
        ((1, 98, 40, 1), (5, 5), (2, 3), "SAME", ("1, t, 40, 1",)),
        ((1, 64, 131, 4), (2, 2), (1, 3), "VALID", None),
        ((1, 80, 84, 3), (8, 8), (8, 8), "VALID", None),
    ],
)
def test_a_row_of_the_window_becomes_one_tap(image, window, strides, padding, shapes):
    subject = first_layer(image, window, strides, padding, shapes)
    model, report = subject.model(quantize="int8")
    assert list(filters_of(model).shape) == [64, window[0], 1, window[1] * image[-1]]
    assert subject.snr(model) > 30
    assert not report.quantization.float_ops


@pytest.mark.parametrize("backend", ["direct", "tf"])
def test_it_passes_the_check(backend):
    _, report = first_layer((1, 32, 45, 3), (7, 7), (2, 2)).convert(quantize="int8", backend=backend, parity="enforce")
    assert report.verdict == "pass"


@pytest.mark.parametrize("options", [{"target": "micro"}, {"quantize_io": "integer"}])
def test_a_model_for_an_accelerator_keeps_its_window(options):
    model, _ = first_layer((1, 32, 45, 3), (7, 7), (2, 2)).model(quantize="int8", **options)
    assert list(filters_of(model).shape) == [64, 7, 7, 3]


def test_with_float_data_the_weights_are_widened_on_loading():
    model, report = first_layer((1, 32, 45, 3), (7, 7), (2, 2)).model(quantize="int8_weights")
    assert filters_of(model).type == schema.TensorType.FLOAT32
    assert report.quantization.weight_bytes["int8"] == 7 * 7 * 3 * 64


def test_a_thin_first_layer_with_few_of_the_weights_gets_float16_however_much_work_it_does():
    def classify(image):
        return jax.nn.relu(conv(image, weight(5, 5, 3, 16))).reshape(1, -1) @ weight(16 * 16 * 16, 32)

    _, report = Subject(classify, (rand(1, 16, 16, 3),)).convert(quantize="int8_weights")
    assert list(report.quantization.recipe.values()) == ["float16", "int8"]


def mobile_block():
    def block(x):
        for seed in range(4):
            x = jax.nn.hard_swish(conv(x, weight(3, 3, 32, 32, seed=seed) * 2))
        return conv(nn.avg_pool(x, (2, 2), (2, 2)), weight(1, 1, 32, 8))

    return Subject(block, *((rand(1, 32, 32, 32, seed=seed),) for seed in range(2)))


def test_ops_with_no_int8_kernel_stay_in_the_delegate():
    model, report = mobile_block().model(quantize="int8", parity="enforce", min_top1=0)
    assert report.verdict == "pass" and mobile_block().snr(model) > 24
    assert filters_of(model).type == schema.TensorType.INT8
    assert {x.op for x in report.quantization.float_ops} == {"HARD_SWISH", "AVERAGE_POOL_2D"}
    assert [x["op_name"] for x in model.interpreter._get_ops_details()].count("DELEGATE") == 1


def test_with_integer_inputs_and_outputs_those_ops_compute_on_integers():
    model, report = mobile_block().model(quantize="int8", quantize_io="integer")
    assert not report.quantization.float_ops and not model.counts["DEQUANTIZE"]


@pytest.mark.parametrize("mode", ["float16", "int8_weights", "int8"])
def test_a_large_depthwise_filter_is_split_in_a_quantized_model_too(mode):
    def layer(x):
        numbers = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, weight(7, 7, 1, 64), (1, 1), "SAME", None, None, numbers, 64)

    subject = Subject(layer, *((rand(1, 14, 14, 64, seed=seed),) for seed in range(2)))
    model, _ = subject.model(quantize=mode)
    assert model.counts["DEPTHWISE_CONV_2D"] == 3 and subject.snr(model) > 30
