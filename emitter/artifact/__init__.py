"""The jax.export container. This package is the only one that touches private JAX API."""

from emitter.artifact.container import Artifact, Leaf, read

__all__ = ["Artifact", "Leaf", "read"]
