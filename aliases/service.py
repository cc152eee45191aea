"""Installed at the top level, so that `import service` gives `jax2tflite.service`."""

from jax2tflite.aliasing import alias

alias(__name__)
