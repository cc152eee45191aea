"""Converts jax.export artifacts to TFLite models, and checks them against JAX."""
