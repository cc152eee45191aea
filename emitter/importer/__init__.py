"""Walks a StableHLO module, and has the lowering rules build its graph."""

from jax2tflite.emitter.importer.module import Imported, import_artifact
from jax2tflite.emitter.importer.sites import Site

__all__ = ["Imported", "Site", "import_artifact"]
