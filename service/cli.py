"""For a `jax2tflite` script that was installed before the command moved. `make install` replaces it."""

from jax2tflite.cli import main

__all__ = ["main"]
