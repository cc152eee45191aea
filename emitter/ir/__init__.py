"""The intermediate representation. Importing it registers the ops and their simplifiers."""

from jax2tflite.emitter.ir import ops, simplify_arithmetic, simplify_movement

__all__ = ["ops", "simplify_arithmetic", "simplify_movement"]
