"""Everything that crosses a boundary: options, reports, jobs and problems."""

from importlib.metadata import version

VERSION = version("jax2tflite")
