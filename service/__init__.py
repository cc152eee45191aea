"""The HTTP API, its jobs and the command line."""

from jax2tflite.aliasing import alias

if __name__ == "service":  # with a checkout on the path, Python finds this folder before aliases/
    alias(__name__)
