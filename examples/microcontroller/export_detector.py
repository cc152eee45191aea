"""Trains a small CNN to tell which way the stripes of an image run, and saves it with samples to calibrate on."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
rng = np.random.default_rng(0)


def stripes(count):
    """Noisy 16 x 16 images, and for each which of four directions its stripes take."""
    labels = rng.integers(0, 4, count)
    angles, (rows, columns) = labels[:, None, None] * np.pi / 4, np.mgrid[:16, :16]
    waves = np.sin(rows * np.cos(angles) + columns * np.sin(angles) + rng.uniform(0, 7, (count, 1, 1)))
    return np.float32(waves + rng.normal(0, 0.3, waves.shape))[..., None], labels


def scores(params, image):
    for name in ("first", "second"):
        with jax.named_scope(name):
            layout = ("NHWC", "HWIO", "NHWC")
            image = jax.nn.relu(jax.lax.conv_general_dilated(image, params[name], (2, 2), "SAME", None, None, layout))
    with jax.named_scope("head"):
        return image.mean((1, 2)) @ params["head"]


@jax.jit
def step(params, images, labels):
    def loss(params):
        return -jnp.mean(jax.nn.log_softmax(scores(params, images)) * jax.nn.one_hot(labels, 4))

    return jax.tree.map(lambda weights, slope: weights - 0.3 * slope, params, jax.grad(loss)(params))


shapes = {"first": (3, 3, 1, 16), "second": (3, 3, 16, 32), "head": (32, 4)}
params = {name: np.float32(rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape)) for name, shape in shapes.items()}
for _ in range(100):
    params = step(params, *stripes(32))


def detect(image):
    return {"scores": scores(params, image)}


exported = jax.export.export(jax.jit(detect))(jax.ShapeDtypeStruct((1, 16, 16, 1), np.float32))
Path("detector.jaxexport").write_bytes(exported.serialize())
np.savez("samples.npz", image=stripes(8)[0][:, None])  # 8 samples, each a batch of one
