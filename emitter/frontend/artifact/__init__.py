"""The jax.export container. This package is the only one that touches private JAX API."""

from jax2tflite.emitter.frontend.artifact.container import Artifact, Leaf, read
