"""Other systems: callbacks to whoever asked for a job, and the MLflow registry."""

from functools import partial

from jax2tflite.service.hooks import callback, mlflow
from jax2tflite.service.jobs.maintenance import PeriodicTasks
from jax2tflite.service.jobs.outbox import Handler
from jax2tflite.service.node import Node


def handlers(node: Node) -> dict[str, Handler]:
    """The outbox's handlers, by the names that its stored tasks use."""
    functions = {
        callback.HANDLER: callback.deliver,
        mlflow.FETCH: mlflow.fetch,
        mlflow.PUBLISH: mlflow.publish,
        mlflow.RETRY: mlflow.retry,
    }
    return {name: partial(handler, node) for name, handler in functions.items()}


def periodic_tasks(node: Node) -> PeriodicTasks:
    def search_registry() -> None:
        mlflow.search(node)

    return {search_registry: node.settings.mlflow_catch_up_seconds} if node.settings.mlflow_url else {}
