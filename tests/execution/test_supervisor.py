"""How each kind of exit is diagnosed. A shell stands in for the child, and really dies that way."""

import errno
import subprocess
from functools import partial

import psutil
import pytest

from jax2tflite.execution import supervisor
from jax2tflite.execution.portable import SubprocessChild
from jax2tflite.execution.settings import TaskSettings
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.task import Task
from tests.service.harness import gone, posix_only, until

pytestmark = posix_only


class Shell(SubprocessChild):
    def __init__(self, script, folder):
        self._process = subprocess.Popen(["sh", "-c", f"ulimit -c 0; {script}"], cwd=folder)


def supervise(script, folder):
    task = Task(kind="convert", options=Options(), inputs=[])
    return supervisor.run(task, folder, TaskSettings(job_seconds=1), partial(Shell, script), lambda stage: None)


@pytest.mark.parametrize(
    ("script", "code", "words"),
    [
        ("echo read > stages; kill -SEGV $$", "invalid_artifact", "corrupted"),
        ("printf 'read\\nimport\\n' > stages; kill -ABRT $$", "invalid_artifact", "corrupted"),
        ("echo read > stages; echo 'what(): std::bad_alloc' > log; kill -ABRT $$", "limit_exceeded", "memory"),
        (
            "echo emit > stages; echo 'nanobind::str(): conversion error!' > log; exit 1",
            "invalid_artifact",
            "corrupted",
        ),
        ("echo import > stages; echo 'KeyError: 7' > log; exit 1", "internal", "KeyError: 7. This is a bug"),
        ("echo lower > stages; kill -SEGV $$", "internal", "'lower'"),
        ("echo 'KeyError: 7' > log; exit 1", "internal", "KeyError: 7"),
    ],
)
def test_a_failure_is_diagnosed_and_never_cached(tmp_path, script, code, words):
    outcome = supervise(script, tmp_path)
    assert (outcome.problem.code, outcome.repeatable) == (code, False)
    assert words in outcome.problem.detail


def test_a_full_disk_is_the_machines_fault(tmp_path):
    with pytest.raises(OSError, match="No space"):
        supervise(f"exit {errno.ENOSPC}", tmp_path)


def test_a_child_that_runs_too_long_is_killed_with_all_it_started(tmp_path):
    outcome = supervise("sleep 600 & echo $! > helper; wait", tmp_path)
    assert "JAX2TFLITE_JOB_SECONDS" in outcome.problem.detail
    helper = int((tmp_path / "helper").read_text())
    until(lambda: not psutil.pid_exists(helper) or gone(psutil.Process(helper)))
