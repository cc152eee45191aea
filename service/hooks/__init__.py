"""Other systems: callbacks to whoever asked for a job, and the MLflow registry."""

from functools import partial

from service.hooks import callback
from service.jobs.errands import Handler
from service.node import Node


def handlers(node: Node) -> dict[str, Handler]:
    """By the names that stored errands carry."""
    return {callback.HANDLER: partial(callback.deliver, node)}
