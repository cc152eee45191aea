"""Everything that crosses a boundary: options, reports, jobs and problems."""

from importlib.metadata import version

from jax2tflite.aliasing import alias

if __name__ == "schemas":  # with a checkout on the path, Python finds this folder before aliases/
    alias(__name__)

VERSION = version("jax2tflite")
