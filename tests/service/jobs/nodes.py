"""Nodes in the test's own process, for tests of the store that need no conversion."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

from jax2tflite.schemas.options import Options
from jax2tflite.schemas.task import Protections
from jax2tflite.service.input_writer import InputWriter
from jax2tflite.service.jobs.maintenance import MaintenanceLoop

STORE_V1 = Path(__file__).with_name("store_v1")


def accept(node, content, filename=""):
    with node.scratch.folder() as folder, InputWriter(folder, 100) as writer:
        writer.begin("artifact", filename)
        writer.write(content)
        return node.jobs.submit(writer.submission("convert", Options(), None))


def maintenance_of(node, worker="a worker"):
    return MaintenanceLoop(node, worker, Protections(files=False, network=False, signals=False))


def copy_version_1(data, *, with_files=True):
    """It is as a killed service left it: y = 2x converted, and y = 3x running. Never regenerate it; add the next."""
    data.mkdir(exist_ok=True)
    if with_files:
        shutil.copytree(STORE_V1 / "files", data / "files")
    with contextlib.closing(sqlite3.connect(data / "jobs.sqlite")) as database:
        database.executescript((STORE_V1 / "jobs.sql").read_text())
    return data
