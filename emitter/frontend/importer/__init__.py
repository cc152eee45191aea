"""Walks a StableHLO module, and has the lowering rules build its graph."""

from jax2tflite.emitter.frontend.importer.module import Imported, import_artifact
from jax2tflite.emitter.frontend.importer.sites import Index, Place, Site
