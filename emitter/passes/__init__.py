"""The passes that run between import and a back end. `compiler` gives their order."""

from jax2tflite.emitter.passes.driver import Pass, is_fast, run
from jax2tflite.emitter.passes.stages import FITTED, IMPORTED, LEGALIZED, OPTIMIZED, SELECTED, Stage
