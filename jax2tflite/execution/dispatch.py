"""Runs a task for the command or the Python API: on a server if one is named, and otherwise in a child process."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax2tflite.execution import launchers, supervisor
from jax2tflite.execution.fingerprint import fingerprint
from jax2tflite.execution.settings import PREFIX, TaskSettings
from jax2tflite.schemas.task import Outcome, Task, Watcher

# Each starts on first use, and ends with this process.
_LAUNCHERS = launchers.by_backend()


def execute(
    task: Task,
    folder: Path,
    settings: TaskSettings,
    given_options: Mapping[str, Any],
    *,
    server: str | None,
    token: str | None = None,
    watch: Watcher = lambda _: None,
    is_only_task: bool = False,
) -> Outcome:
    """Run the task, and leave its results in `folder`.

    Args:
        given_options: The options that the user set. A server gets only these, so that its own defaults apply.
        server, token: By default, those in the environment.
        is_only_task: This process will run no other task, and has started no thread.
    """
    if server := _named(server):
        from jax2tflite.execution import remote  # httpx is slow to import

        options = {**settings.model_dump(include={"backend"}, exclude_unset=True), **given_options}
        return remote.run(task, options, folder, server, watch, token)
    launcher = _LAUNCHERS[task.options.backend if task.kind == "convert" else "direct"]
    return supervisor.run(task, folder, settings, launchers.start_only_child if is_only_task else launcher.start, watch)


def converter_release(server: str | None, watch: Watcher) -> str:
    """Identifies the software that `execute` would run a task with."""
    if not (server := _named(server)):
        return fingerprint()
    from jax2tflite.execution import remote

    return f"{fingerprint()} {remote.release_of(server, watch)}"


def _named(server: str | None) -> str | None:
    return os.environ.get(f"{PREFIX}SERVER") if server is None else server
