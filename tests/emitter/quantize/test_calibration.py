"""What calibration does for a quantized model: smoothing, error feedback and ranges."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax2tflite.emitter.ir import F32, Program, constant, ops, workspace
from jax2tflite.emitter.passes.quantize import statistics
from jax2tflite.emitter.passes.quantize.smoothing import smooth
from jax2tflite.emitter.passes.quantize.statistics import Moments, Statistics
from jax2tflite.emitter.quantize import feedback
from jax2tflite.emitter.quantize.calibration import Distribution
from jax2tflite.emitter.quantize.rounding import _to_int4, _to_int8
from jax2tflite.emitter.quantize.scales import _range_of
from tests.emitter.quantize.models import Subject, conv, decibels, weight
from tests.support import rand

OUTLIERS = np.where(np.arange(64) % 16, 1, 100).astype(np.float32)
"""A few channels dwarf the rest, and the next layer's weights make up for it, as in trained models."""


def draws(*shape, count=3):
    return [(rand(*shape, seed=100 + seed),) for seed in range(count)]


def test_outlier_channels_are_smoothed_by_a_factor_that_siblings_share():
    first, second = (weight(64, 64, seed=seed) / OUTLIERS[:, None] for seed in (1, 2))
    subject = Subject(lambda x: jnp.tanh(x @ first) * (x @ second), *((x * OUTLIERS,) for (x,) in draws(32, 64)))
    plain, calibrated = (
        subject.model(samples=each, quantize="int8_weights", target="litert")[0] for each in ([], None)
    )
    assert subject.snr(plain) < 20 < 35 < subject.snr(calibrated)
    assert calibrated.counts["MUL"] == plain.counts["MUL"] + 1


def test_the_tf_back_end_converts_once_and_gets_the_same_weights_and_names(monkeypatch):
    from jax2tflite.emitter.backends.tensorflow import converter

    calls, convert = [], converter._converted
    monkeypatch.setattr(converter, "_converted", lambda function: calls.append(function) or convert(function))
    first, second = weight(64, 300) / OUTLIERS[:, None], weight(300, 64, seed=1)
    subject = Subject(lambda x: jax.nn.relu(x @ first) @ second, *((x * OUTLIERS,) for (x,) in draws(2, 16, 64)))
    (direct, wanted), (tf, report) = (subject.model(quantize="int8_weights", backend=x) for x in ("direct", "tf"))
    assert len(calls) == 1
    assert subject.snr(tf) == pytest.approx(subject.snr(direct), abs=0.1)
    assert subject.snr(tf) > 35
    assert report.quantization.recipe == wanted.quantization.recipe


def test_smoothed_weights_are_recipes_and_the_function_stays_the_same():
    x, first, second = rand(32, 64), weight(64, 512), weight(512, 64, seed=1)
    with workspace():
        given = ops.Input(x.shape, F32)
        hidden = ops.Dense(given, constant(first.T), constant(rand(512)), ops.Relu)
        last = ops.Dense(hidden, constant(second.T), constant(rand(64)))
        moments = Moments.empty(512, with_products=False)
        moments.add(rand(32, 512) * np.tile(OUTLIERS, 8))
        found = Statistics({last.weights: [moments]}, set(), set())
        (program,) = smooth(lambda _: found, [Program({"x": given}, {"y": last})])

    def run(layer):
        data = x if layer.x is given else np.maximum(run(layer.x), 0)
        return data @ layer.weights.data.T + layer.bias.data

    smoothed = program.outputs["y"]
    assert [type(each.weights.source) for each in (smoothed.x, smoothed)] == [ops.Div, ops.Mul]
    np.testing.assert_allclose(run(smoothed), run(last), atol=1e-5)
    assert np.ptp(found.moments[smoothed.weights][0].energy) < np.ptp(moments.energy) / 10


@pytest.mark.parametrize("mode", ["int8_weights", "int8"])
def test_in_a_residual_network_the_factors_fold_into_the_weights(mode):
    stem, inner, last = (
        weight(3, 3, 2, 64) * OUTLIERS,
        weight(1, 1, 64, 64) / OUTLIERS[:, None],
        weight(64, 16) / OUTLIERS[:, None],
    )

    def network(image):
        x = jax.nn.relu(conv(image, stem) + OUTLIERS / 4)
        return jax.nn.relu(x + conv(x, inner * OUTLIERS))[:, ::2].mean(2) @ last

    subject = Subject(network, *draws(1, 8, 8, 2))
    model, report = subject.model(quantize=mode, target="litert")
    assert subject.snr(model) > 30
    assert "MUL" not in model.ops
    assert not report.quantization.float_ops


def test_a_tied_table_is_smoothed_and_still_stored_once():
    table = rand(100, 64) / OUTLIERS
    subject = Subject(
        lambda ids, x: (jnp.asarray(table)[ids] * OUTLIERS, x @ table.T),
        (np.arange(9, dtype=np.int32), rand(40, 64) * OUTLIERS),
    )
    model, report = subject.model(quantize="int8_weights")
    assert decibels(model(*subject.samples[0])[1], subject.samples[0][1] @ table.T) > 35
    assert subject.snr(model) > 35
    assert report.quantization.weight_bytes["int8"] == table.size


@pytest.mark.parametrize("shapes", [None, ("t",)])
def test_without_samples_the_channels_that_follow_a_lookup_are_smoothed(shapes):
    table, head = rand(100, 64), weight(64, 64) / OUTLIERS[:, None]
    subject = Subject(
        lambda ids: jnp.tanh(jnp.asarray(table)[ids]) * OUTLIERS @ head, (np.int32([7, 3, 99]),), shapes=shapes
    )
    assert subject.snr(subject.model(samples=[], quantize="int8_weights")[0]) > 35


def test_residual_sums_and_gates_leave_saturated_values_out_of_the_range():
    first, second, deep = weight(64, 64), weight(64, 64, seed=1), np.float32(np.arange(64) % 8 == 0) * -300
    for activation in (lambda h, x: jax.nn.relu(h + x), lambda h, _: jax.nn.silu(h), lambda h, _: jnp.tanh(h)):
        subject = Subject(lambda x, f=activation: f(x @ first + deep, x) @ second, *draws(64, 64))
        model, report = subject.model(quantize="int8")
        assert subject.snr(model) > 28
        assert not report.quantization.float_ops


@pytest.mark.parametrize(("bits", "in_blocks"), [(4, True), (4, False), (8, False)])
def test_rounding_with_feedback_beats_rounding_to_nearest_on_new_rows(bits, in_blocks, monkeypatch):
    monkeypatch.setattr(statistics, "_WIDEST_BLOCK", 48)
    rows, weights = rand(1000, 8) @ rand(8, 96, seed=1) + rand(1000, 96, seed=2) / 4 + 1, rand(24, 96, seed=3)
    moments = Moments.empty(96, with_products=True)
    moments.add(rows[:500])

    def errors(known):
        rounded = _to_int4(weights, known, in_blocks) if bits == 4 else _to_int8(weights, (1,), known, None)
        stored = rounded.integers * np.repeat(rounded.scales, 24 * 96 // rounded.scales.size).reshape(24, 96)
        return rows[500:] @ (stored - weights).T + (rounded.shift if known else 0)

    calibrated, nearest = errors([moments]), errors([])
    assert np.linalg.norm(calibrated) < 0.5 * np.linalg.norm(nearest)
    assert np.abs(calibrated.mean(0)).mean() < 0.1 * calibrated.std()


def test_a_range_leaves_out_a_rare_extreme_and_keeps_the_other_side():
    def high(extreme):
        data, seen = rand(20000, 64), Distribution()
        data[0, 0] = extreme
        seen.add(data, 1, np.random.default_rng(0))
        return _range_of(seen, "int8", may_clip=True)[1]

    assert high(20) < 16
    assert high(-20) > 3.5


def test_a_range_leaves_room_as_far_as_the_samples_peaks_scatter():
    def high(*peaks):
        seen = Distribution()
        for peak in peaks:
            seen.add(np.float32([[0.1, peak]]), len(peaks), np.random.default_rng(0))
        return _range_of(seen, "int8", may_clip=False)[1]

    assert high(6, 6, 6) == 6
    assert 6 < high(5.7, 6, 6) < high(3, 5, 6)


def test_a_residual_stream_with_a_massive_token_stays_in_float():
    up, down, head = weight(32, 64), weight(64, 32, seed=1), weight(32, 32, seed=2)

    def block(x):
        x = x + jax.nn.relu(jax.nn.standardize(x) @ up) @ down
        return jax.nn.standardize(x) @ head

    subject = Subject(block, *((x * np.float32([300] + [1] * 15)[:, None],) for (x,) in draws(16, 32)))
    model, report = subject.model(quantize="int8")
    assert subject.snr(model) > 30
    assert any("would keep only" in each.reason for each in report.quantization.float_ops)
    assert not [each for each in report.quantization.float_ops if each.op == "FULLY_CONNECTED"]


@pytest.mark.parametrize("mode", ["int8_weights", "int8"])
@pytest.mark.parametrize("is_folded", [False, True])
def test_sensors_in_raw_units(mode, is_folded):
    mean, spread = np.tile(np.float32([101325, 293, 50, 0]), 8), np.tile(np.float32([500, 5, 10, 0.1]), 8)
    first, second = weight(32, 32), weight(32, 32, seed=1)

    def hidden(x):
        return x @ (first / spread[:, None]) - mean / spread @ first if is_folded else (x - mean) / spread @ first

    subject = Subject(lambda x: jax.nn.relu(hidden(x)) @ second, *((mean + spread * x,) for (x,) in draws(16, 32)))
    model, report = subject.model(quantize=mode)
    assert subject.snr(model) > 24
    assert not report.quantization.float_weights


@pytest.mark.parametrize("mode", ["int8_weights", "int8"])
def test_a_spectrum_stays_in_float_up_to_its_logarithm(mode):
    transform, bands, head = weight(64, 48), np.abs(weight(48, 32, seed=1)), weight(32, 32, seed=2)
    subject = Subject(lambda x: jnp.log((x @ transform) ** 2 @ bands + 1e-6) @ head, (rand(16, 64),))
    _, report = subject.model(quantize=mode)
    assert [(x.shape, "logarithm" in x.reason) for x in report.quantization.float_weights] == [
        ([48, 64], True),
        ([32, 48], True),
    ]


@pytest.mark.parametrize("power", [jnp.abs, lambda z: jnp.abs(z) ** 2, lambda z: z.real**2 + z.imag**2])
def test_a_strong_tone_does_not_mask_the_rest_of_a_fourier_transform(power):
    bands, head, tone = np.eye(129, 32, dtype=np.float32), weight(32, 32), np.sin(np.arange(256) * 2, dtype=np.float32)

    def spot(frames):
        return jnp.log(power(jnp.fft.rfft(frames * jnp.hanning(256))) @ bands + 1e-9) @ head

    subject = Subject(spot, (tone + rand(16, 256) / 1000,))
    model, _ = subject.model(quantize="int8")
    assert subject.snr(model) > 35
    assert model.counts["QUANTIZE"] == 1


@pytest.mark.parametrize("options", [{}, {"numerics": "strict"}, {"backend": "tf"}], ids=str)
@pytest.mark.parametrize("root", [jnp.abs, lambda z: jnp.abs(z) ** 2, lambda z: jnp.sqrt(z.real**2 + z.imag**2)])
def test_the_guards_of_roots_and_logarithms_do_not_hide_a_spectrum(root, options):
    bands, head, tone = np.eye(129, 32, dtype=np.float32), weight(32, 32), np.sin(np.arange(256) * 2, dtype=np.float32)
    fourier = (np.exp(-2j * np.pi * np.outer(np.arange(256), np.arange(129)) / 256).T * np.hanning(256)).T

    def spot(frames):
        spectrum = jax.lax.complex(frames @ np.float32(fourier.real), frames @ np.float32(fourier.imag))
        return jnp.log(root(spectrum) @ bands + 1e-9) @ head

    subject = Subject(spot, (tone + rand(16, 256) / 1000,))
    model, report = subject.model(quantize="int8_weights", **options)
    assert subject.snr(model) > 35
    assert report.quantization.weight_bytes["int8"] == head.size


@pytest.mark.parametrize("backend", ["direct", "tf"])
@pytest.mark.parametrize("shapes", [None, ("t, 64",), ("b, t, 64",)])
def test_int4_layers_share_one_rotation_of_their_input(backend, shapes):
    shape, sizes = (2, 40, 64) if shapes and "b" in shapes[0] else (80, 64), np.float32([30, 1, 1, 1] * 16)
    samples = [(rand(*shape, seed=seed) * sizes,) for seed in range(4)]
    source = Subject(lambda x: (x @ weight(64, 64), x @ weight(64, 64, seed=1)), *samples, shapes=shapes)
    model, report = source.model(quantize="int4_weights", backend=backend)
    assert source.snr(model) > (25 if len(shape) == 2 else 20)  # two symbolic sizes rule out the rotation
    assert list(report.quantization.recipe.values()) == ["int4", "int4"]
    assert model.counts["FULLY_CONNECTED"] == (3 if len(shape) == 2 else 2) and not report.quantization.float_weights


def test_few_samples_with_offsets_do_not_spoil_the_next():
    """The rows vary along a few directions, and each sample lies elsewhere."""
    directions, weights = rand(8, 128), weight(128, 64)
    drawn = [(rand(256, 8, seed=seed) @ directions / 3 + rand(1, 128, seed=seed),) for seed in range(12)]
    source, later = Subject(lambda x: x @ weights, *drawn[:4]), Subject(lambda x: x @ weights, *drawn[4:])
    calibrated, nearest = (source.model(quantize="int4_weights", samples=x)[0] for x in (None, []))
    assert later.snr(calibrated) > later.snr(nearest)


def test_a_tall_layer_is_rounded_for_the_directions_of_its_rows_that_no_sample_showed(monkeypatch):
    """As after training, the weights and the samples' offsets lie mostly along the same directions."""
    directions, moments = rand(16, 64), Moments.empty(64, with_products=True)
    weights, offsets = (rand(256, 16, seed=seed) @ directions + rand(256, 64, seed=seed + 1) for seed in (1, 3))
    for seed, offset in enumerate(offsets[:4]):
        moments.add(offset + rand(64, 64, seed=10 + seed))

    def error():
        rounded = _to_int4(weights, [moments])
        stored = rounded.integers * np.repeat(rounded.scales, 32, 1)
        return np.square(offsets[4:] @ (stored - weights).T + rounded.shift).sum()

    aligned = error()
    monkeypatch.setattr(feedback, "_ALIGNED", 0)
    assert aligned < 0.8 * error()


@pytest.mark.slow
@pytest.mark.parametrize("power", [1, 3])
def test_int8_layers_are_rotated_only_after_outliers(power):
    samples = [(rand(64, 256, seed=seed) ** power,) for seed in range(4)]
    source = Subject(lambda x: jnp.tanh(x @ weight(256, 4096) / 8) @ weight(4096, 256), *samples)
    model, _ = source.model(quantize="int8_weights")
    assert model.counts["FULLY_CONNECTED"] == (3 if power == 3 else 2) and source.snr(model) > 35
