"""Other systems: callbacks to whoever asked for a job, and the MLflow registry."""

from functools import partial

from jax2tflite.service.hooks import callback, mlflow
from jax2tflite.service.jobs.errands import Handler
from jax2tflite.service.node import Node


def handlers(node: Node) -> dict[str, Handler]:
    """By the names that stored errands carry."""
    functions = {callback.HANDLER: callback.deliver, mlflow.FETCH: mlflow.fetch, mlflow.PUBLISH: mlflow.publish}
    return {name: partial(handler, node) for name, handler in functions.items()}
