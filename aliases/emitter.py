"""Installed at the top level, so that `import emitter` gives `jax2tflite.emitter`."""

from jax2tflite.aliasing import alias

alias(__name__)
