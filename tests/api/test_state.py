"""A model steps as its stateful object does, or it is refused. Either way, the object is left as it was."""

import collections
import types
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax2tflite
from jax2tflite.api import tracing
from jax2tflite.schemas.problem import InvalidArtifact, InvalidOption
from tests.support import rand

X = rand(2, 3, 4)
total = np.float32(0)


def export(function, *args):
    return tracing.export(function, args or (X,), {}, {}, weights_apart=True)[0]


def assert_steps_and_intact(make, x=X, **options):
    ours, twin = make(), make()
    model, frames = jax2tflite.convert(ours, x, **options), rand(4, *x.shape)
    wanted = [twin(frame) for frame in frames]
    assert not np.array_equal(twin(frames[0]), wanted[0])
    for _ in range(2):
        np.testing.assert_allclose([model(frame) for frame in frames], wanted, atol=1e-5)
        model.reset()
    np.testing.assert_array_equal([ours(frame) for frame in frames], wanted)
    return model


def assert_refused_and_intact(make, words):
    ours, twin = make(), make()
    for _ in range(2):  # no cached trace lets the second attempt through
        with pytest.raises(InvalidArtifact, match=f"A call changes .*{words}"):
            jax2tflite.convert(ours, X)
    for _ in range(2):
        np.testing.assert_array_equal(ours(X), twin(X))


@pytest.fixture(scope="module")
def keras():
    import keras

    assert keras.backend.backend() == "jax"
    return keras


def network(keras, *layers):
    return keras.Sequential([keras.Input(batch_shape=X.shape), *layers])


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["LSTM", "Dropout"])
def test_keras_state_goes_on_from_where_it_is(keras, layer):
    def make():
        keras.utils.set_random_seed(0)
        model = network(keras, keras.layers.LSTM(2, stateful=True) if layer == "LSTM" else keras.layers.Dropout(0.5))
        model(X)
        return model if layer == "LSTM" else partial(model, training=True)

    assert not any(x.starts_at_zero for x in assert_steps_and_intact(make).report.state)


def test_keras_in_inference_converts(keras):
    layers = keras.layers
    dense = layers.Dense(4, activity_regularizer="l2")
    model = network(keras, dense, layers.BatchNormalization(), layers.Dropout(0.5), layers.GRU(2, dropout=0.5))
    want = model(X)
    np.testing.assert_allclose(jax2tflite.convert(model, X, parity="off")(X), want, atol=1e-5)
    assert np.isfinite(model.losses).all()
    np.testing.assert_array_equal(model(X), want)


def running_sum():
    state = jnp.zeros(4)

    def step(x):
        nonlocal state
        state = state + x
        return state

    return step


def difference_from_the_last():
    memory = types.SimpleNamespace(last=None)

    def step(x):
        last, memory.last = x if memory.last is None else memory.last, x
        return x - last

    return step


def moving_average():
    window = collections.deque(maxlen=3)
    return lambda x: window.append(x) or sum(window) / len(window)


def counter_in_place():
    steps = np.zeros(1, np.float32)
    return lambda x: x * np.add(steps, 1, out=steps)


class Noise:
    __slots__ = ("key",)

    def __init__(self):
        self.key = jax.random.key(0)

    def __call__(self, x):
        self.key, key = jax.random.split(self.key)
        return x + jax.random.normal(key, x.shape)


class Schedule(nnx.Module):
    def __init__(self):
        self.scale, self.step = nnx.Param(jnp.ones(4)), 0

    def __call__(self, x):
        self.step += 1
        return x * self.scale[...] / self.step


def nnx_closure():
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    return lambda x: dropout(x)


def linen_batch_norm():
    norm = linen.BatchNorm(use_running_average=False)
    bound = norm.bind(norm.init(jax.random.key(0), X), mutable=["batch_stats"])
    return lambda x: bound(x)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (difference_from_the_last, "memory/last"),
        (moving_average, "window"),
        (counter_in_place, "steps"),
        (Schedule, "step"),
        (nnx_closure, "a Flax variable"),
        (lambda: nnx.BatchNorm(4, rngs=nnx.Rngs(0)), "mean.*module.eval"),
        (lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)), "count.*module.eval"),
        (linen_batch_norm, "mean"),
        (lambda: linen.Dropout(0.5, deterministic=False).bind({}, rngs={"dropout": jax.random.key(0)}), "dropout"),
    ],
)
def test_other_state(make, words):
    assert_refused_and_intact(make, words)


class Sampler(nnx.Module):
    def __init__(self, rngs):
        self.rngs = rngs

    def __call__(self, x):
        return x + jax.random.uniform(self.rngs.noise(), x.shape)


def shared_stream():
    rngs = nnx.Rngs(0, noise=1)
    module = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), Sampler(rngs), nnx.Dropout(0.5, rngs=rngs), Sampler(rngs))
    module.eval()
    return module


def cached_attention():
    module = nnx.MultiHeadAttention(2, 4, decode=True, rngs=nnx.Rngs(0))
    module.init_cache((2, 8, 4))
    module.eval()
    return module


def delay_line():
    line = [jnp.ones(X.shape)] * 2

    def step(x):
        line.append(x)
        return line.pop(0)

    return step


@pytest.mark.slow
@pytest.mark.parametrize("make", [shared_stream, cached_attention, delay_line, Noise])
def test_an_objects_arrays_become_variables(make):
    assert_steps_and_intact(make, X[:, :1] if make is cached_attention else X)


@pytest.mark.slow
def test_training_mode_on_request_and_verify():
    make = partial(nnx.Dropout, 0.5)
    model = assert_steps_and_intact(lambda: make(rngs=nnx.Rngs(0)), state="internal")
    reports = (jax2tflite.verify(make(rngs=nnx.Rngs(i)), model, X, state="internal", parity="report") for i in (0, 1))
    assert [x.verdict for x in reports] == ["pass", "fail"]


@pytest.mark.parametrize("options", [{"target": "gpu"}, {"state": "external"}])
def test_an_objects_state_needs_variables(options):
    with pytest.raises(InvalidOption, match=r"keeps state only with .*takes the state as an argument"):
        jax2tflite.convert(Noise(), X, **options)


class Smoother(eqx.Module):
    layer: eqx.nn.MLP
    level: eqx.nn.StateIndex

    def __init__(self):
        self.layer, self.level = eqx.nn.MLP(4, 4, 8, 1, key=jax.random.key(0)), eqx.nn.StateIndex(jnp.ones(4))

    def __call__(self, x, state):
        level = state.get(self.level) / 2 + self.layer(x)
        return level * x, state.set(self.level, level)


@pytest.mark.slow
def test_equinox_state_is_passed_as_the_module_takes_it_or_kept_inside():
    module, state = eqx.nn.make_with_state(Smoother)()
    outside, inside = (jax2tflite.convert(module, X[0, 0], state, state=x) for x in ("external", "internal"))
    carried = state
    for x in X[0]:
        got, carried = outside(x, carried)
        want, state = module(x, state)
        np.testing.assert_allclose([got, inside(x)], [want, want], atol=1e-6)
    np.testing.assert_allclose(carried.get(module.level), state.get(module.level), atol=1e-6)


@pytest.mark.slow
def test_a_donated_argument_starts_as_its_example():
    @partial(jax.jit, static_argnums=0, donate_argnums=2)
    def step(power, params, carry, x):
        return (carry[0] + x, carry[1] * 2), {"y": params["scale"] * carry[0] ** power + carry[1]}

    params, carry = {"scale": X}, (X + 1, X)
    model = jax2tflite.convert(step, 2, params, carry, X, weights={"params": params}, state="internal", samples=[X, -X])
    for x in rand(3, *X.shape):
        carry, want = step(2, params, carry, x)
        np.testing.assert_allclose(model(x)["y"], want["y"], atol=1e-5)


def test_state_behind_a_jit_and_in_a_global():
    def add(x):
        global total
        total = total + x.sum()
        return total

    jitted = jax.jit(add)
    for _ in range(2):
        with pytest.raises(InvalidArtifact, match="A call changes total"):
            export(jitted)
    assert total == 0


def test_the_object_is_intact_when_its_own_call_fails():
    step = running_sum()
    with pytest.raises(ZeroDivisionError):
        export(lambda x: step(x) + 1 / 0)
    np.testing.assert_array_equal(step(X), X)


def test_a_cache_and_a_log_are_no_state():
    cache, log = {}, types.SimpleNamespace(calls=0, latest=jnp.zeros(4), all=[])

    def function(x):
        y = jax.nn.relu(x)
        if "table" not in cache:
            cache["table"] = jnp.cos(jnp.arange(4.0))
        log.calls, log.latest = log.calls + 1, y
        log.all.append(y)
        return jax.lax.scan(lambda h, row: (h + row, h), y[0], y * cache["table"])[0]

    exported = export(function, jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3, 4"), np.float32))
    assert (cache, log.calls, log.latest.tolist(), log.all) == ({}, 0, [0] * 4, [])
    np.testing.assert_allclose(exported.call(X), function(X), rtol=1e-6)


def test_a_ref_from_outside_is_refused_and_one_of_its_own_is_not():
    def add(ref, x):
        ref[...] += x[0, 0]
        return x + ref[...]

    ref = jax.new_ref(jnp.ones(4))
    for function, *args in (add, ref, X), (partial(add, ref), X), (jax.jit(lambda x: x + ref[...]), X):
        with pytest.raises(InvalidArtifact, match=r"`jax.Ref` that was made outside it.*Pass `ref\[...\]`"):
            jax2tflite.convert(function, *args)
    assert ref[...].tolist() == [1] * 4
    np.testing.assert_allclose(export(lambda x: add(jax.new_ref(x[1, 1]), x)).call(X), X + X[1, 1] + X[0, 0], atol=1e-6)
