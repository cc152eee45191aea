"""What is done to a program between its import and a back end. `compiler` gives the order."""

from jax2tflite.emitter.passes.driver import Pass, is_fast, run
from jax2tflite.emitter.passes.stages import FITTED, IMPORTED, LEGALIZED, OPTIMIZED, SELECTED, Stage
