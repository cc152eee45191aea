"""The jax.export container."""

from jax2tflite.emitter.frontend.artifact.container import Artifact, Leaf, read
