"""Keras models convert without examples, and their inputs and outputs have their layers' names."""

import numpy as np
import pytest

import jax2tflite
from jax2tflite.schemas.problem import InvalidArtifact
from tests.support import rand

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def keras():
    import keras

    return keras


def ports(model):
    return {x.name: x.shape for x in model.report.signatures[0].tensors}


def test_a_sequential_model(keras):
    layers = [keras.layers.Conv2D(4, 3, padding="same"), keras.layers.GlobalAveragePooling2D(name="features")]
    network = keras.Sequential([keras.Input((None, None, 3), name="image"), *layers])
    model = jax2tflite.convert(network)
    assert ports(model) == {"image": ["batch", "image_1", "image_2", 3], "features": ["batch", 4]}
    np.testing.assert_allclose(model(x := rand(2, 5, 7, 3)), network(x), atol=1e-5)
    fixed = jax2tflite.convert(network, x, example_kwargs={"training": False}, parity="off")
    assert ports(fixed) == {"image": [2, 5, 7, 3], "features": [2, 4]}
    np.testing.assert_allclose(fixed(x, training=False), network(x), atol=1e-5)


@pytest.mark.parametrize("as_dict", [False, True])
def test_inputs_that_share_a_length(keras, as_dict):
    tokens, gain = keras.Input((None,), dtype="int32", name="tokens"), keras.Input((None, 1), name="gain.db")
    hidden = keras.layers.Embedding(10, 4)(tokens) * gain
    outputs = [keras.layers.Dense(2, name="tags")(hidden), keras.layers.GlobalMaxPooling1D(name="pooled")(hidden)]
    arguments = [np.int32([[1, 2, 3]]), rand(1, 3, 1)]
    if as_dict:
        network = keras.Model({"tokens": tokens, "gain.db": gain}, dict(zip(("tags", "pooled"), outputs)))
        arguments = dict(zip(("tokens", "gain.db"), arguments))
    else:
        network = keras.Model([tokens, gain], outputs)
    model = jax2tflite.convert(network, samples=(arguments,))
    shapes = {"tokens": ["axis_1"], "gain_db": ["axis_1", 1], "tags": ["axis_1", 2], "pooled": [4]}
    assert ports(model) == {name: ["batch", *shape] for name, shape in shapes.items()}
    got, want = model(arguments), network(arguments)
    for key in ("tags", "pooled") if as_dict else (0, 1):
        np.testing.assert_allclose(got[key], want[key], atol=1e-5)


def test_a_subclass_needs_an_example_and_weights(keras):
    class Doubler(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(2)

        def call(self, signal):
            return 2 * self.dense(signal)

    with pytest.raises(InvalidArtifact, match="no weights yet"):
        jax2tflite.convert(network := Doubler(), x := rand(1, 3))
    network(x)
    with pytest.raises(InvalidArtifact, match="no input layers"):
        jax2tflite.convert(network)
    assert [each.name for each in jax2tflite.inspect(network, x).inputs] == ["signal"]


def test_a_stateful_layer_keeps_its_state_over_chunks_of_any_length(keras):
    signal = keras.Input(batch_shape=(1, None, 3))
    network = keras.Sequential([signal, keras.layers.GRU(4, stateful=True, return_sequences=True)])
    model = jax2tflite.convert(network)
    assert model.report.signatures[0].inputs[0].name.startswith("input_layer")
    for length in (3, 1, 6):
        np.testing.assert_allclose(model(x := rand(1, length, 3)), network(x), atol=1e-5)
