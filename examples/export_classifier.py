"""Exports a small image classifier, for any batch size, as classifier.jaxexport beside this script."""

from pathlib import Path

import jax
import numpy as np

# An artifact records where each op was written. Keep the file's name, and leave this machine's folders out.
jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")

rng = np.random.default_rng(0)
filters = rng.normal(0, 0.3, (3, 3, 1, 8)).astype(np.float32)
weights = rng.normal(0, 0.3, (8, 10)).astype(np.float32)


def classify(image: jax.Array) -> dict[str, jax.Array]:
    features = jax.lax.conv_general_dilated(image, filters, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    logits = jax.nn.relu(features).mean((1, 2)) @ weights
    return {"probabilities": jax.nn.softmax(logits)}


images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 28, 28, 1"), np.float32)
exported = jax.export.export(jax.jit(classify))(images)
Path(__file__).with_name("classifier.jaxexport").write_bytes(exported.serialize())
