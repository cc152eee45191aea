"""Installed at the top level, so that `import schemas` gives `jax2tflite.schemas`."""

from jax2tflite.aliasing import alias

alias(__name__)
