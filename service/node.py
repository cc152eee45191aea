"""What the API and the worker of one process share."""

from jax2tflite.service.jobs.database import FAULTS, Database
from jax2tflite.service.jobs.files import Files, Scratch
from jax2tflite.service.jobs.ledger import Ledger
from jax2tflite.service.settings import Misconfigured, Settings


class Node:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.scratch = Scratch(settings)
        self.files = Files(settings)
        try:
            self.database = Database(settings)
        except FAULTS as error:
            raise Misconfigured(f"The database does not answer: {error.__cause__}") from None
        self.ledger = Ledger(settings, self.database, self.files)
