"""The files through which a parent and its child talk."""

import errno

from pydantic import BaseModel

from jax2tflite.schemas.limits import Limits
from jax2tflite.schemas.task import Task

ORDER = "order.json"
OUTCOME = "outcome.json"
STAGES = "stages"
LOG = "log"

# A child that meets a full disk can write no outcome, so its exit status says so.
NO_ROOM = errno.ENOSPC


class Order(BaseModel):
    task: Task
    limits: Limits
    seconds: int
    memory_bytes: int
