"""The reference of the parity check: the artifact's own StableHLO and weights, run by XLA on the CPU."""

from jax2tflite.emitter.parity.reference.mlir import NotRunnable
from jax2tflite.emitter.parity.reference.runner import LIGHT, PERTURBATIONS, IterationLimit, Reference, TimedOut

__all__ = ["LIGHT", "PERTURBATIONS", "IterationLimit", "NotRunnable", "Reference", "TimedOut"]
