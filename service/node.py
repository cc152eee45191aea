"""What the API and the worker of one process share."""

import structlog

from jax2tflite.service.jobs.binding import Binding
from jax2tflite.service.jobs.database import Database
from jax2tflite.service.jobs.files import Files, Scratch
from jax2tflite.service.jobs.job_store import JobStore
from jax2tflite.service.settings import Settings

log = structlog.get_logger()


class Node:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # A folder that exists may hold the user's other files, so only what we keep in it is made private.
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.scratch = Scratch(settings)
        self.files = Files(settings, before_use=lambda: self.binding.require())
        self.database = Database(settings)
        self.binding: Binding = Binding(settings, self.database, self.files)
        self.jobs = JobStore(settings, self.database, self.files)
        try:
            self.binding.verify()
        except OSError as error:  # It is verified before its first use.
            log.warning("storage failed", error=str(error))
