"""Small models, and a conversion that keeps the report."""

import functools
import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jax2tflite import emitter
from jax2tflite.schemas.options import Options
from tests.support import Model, export, rand


class Network(nn.Module):
    @nn.compact
    def __call__(self, image):

        x = nn.max_pool(nn.relu(nn.Conv(16, (3, 3))(image)), (2, 2), (2, 2))
        x = x + nn.relu6(nn.Conv(16, (9, 9), feature_group_count=16)(x))
        x = nn.relu(nn.Conv(32, (3, 3))(x))
        x = nn.relu(nn.ConvTranspose(8, (2, 2), (2, 2))(x))
        x = nn.avg_pool(x, (4, 4), (4, 4)).reshape(len(x), -1)
        return {"logits": nn.Dense(16)(nn.relu(nn.Dense(64)(x)))}


class Subject:
    def __init__(self, function, *samples, shapes=None):
        self.function, self.samples = function, samples
        self.artifact = export(function, *samples[0], shapes=shapes)

    def convert(self, samples=None, **options):
        """The file's bytes and the report, by default from the direct back end and unchecked."""
        with tempfile.TemporaryDirectory() as folder:
            source, target = Path(folder, "model.jaxexport"), Path(folder, "model")
            source.write_bytes(self.artifact)
            paths = []
            for sample in self.samples if samples is None else samples:
                paths.append(Path(folder, f"{len(paths)}.npz"))
                np.savez(paths[-1], *sample)
            options = Options(**{"backend": "direct", "parity": "off", **options})
            report = emitter.convert(source, target, options, samples=paths)
            return target.read_bytes(), report

    def model(self, **options):
        content, report = self.convert(**options)
        return Model(content), report

    def snr(self, model):
        """The least over all samples and outputs, in dB."""
        pairs = (zip(model(*x), jax.tree.leaves(jax.jit(self.function)(*x)), strict=True) for x in self.samples)
        return min(decibels(got, np.asarray(want)) for each in pairs for got, want in each)


def weight(*shape, seed=0):
    return rand(*shape, seed=seed + 1000) / np.float32(np.prod(shape[:-1]) ** 0.5)


def conv(image, filters):
    return jax.lax.conv_general_dilated(image, filters, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def decibels(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    return 20 * np.log10(np.linalg.norm(want) / (np.linalg.norm(got - want) + 1e-20))


@functools.cache
def cnn():
    """One of each kind of layer."""
    images = [(rand(2, 16, 16, 1, seed=seed),) for seed in range(2)]
    shapes = jax.eval_shape(Network().init, jax.random.key(0), *images[0])
    params = jax.tree.map(lambda x: rand(*x.shape) / np.float32(np.prod(x.shape[:-1]) + 8) ** 0.5, shapes)
    return Subject(lambda image: Network().apply(params, image), *images)


@functools.cache
def language_model():
    """Tied embeddings, a loop with weights of its own and with a stack of them, and symbolic shapes."""
    sizes = np.geomspace(0.05, 1, 200, dtype=np.float32)[:, None]
    table, stack, mixer = rand(200, 64) * sizes, rand(3, 64, 64) / 8, rand(64, 64) / 8

    def predict(tokens, rounds):
        def layer(i, h):
            return h + jnp.tanh(h @ jnp.asarray(stack)[i]) @ mixer

        with jax.named_scope("embed"):
            hidden = jnp.asarray(table)[tokens]
        hidden = jax.lax.fori_loop(0, rounds, layer, hidden)
        return {"hidden": hidden, "logits": hidden @ table.T}

    tokens = [np.random.default_rng(n).integers(0, 200, (2, n), np.int32) for n in (40, 7)]
    return Subject(predict, *((x, np.int32(3)) for x in tokens), shapes=("b, t", ""))
