"""Each guard, tried from a confined process against a file, a socket and a process that the test set up."""

import json
import socket
import subprocess
import sys

import pytest

from tests.service.harness import linux_only, needs

pytestmark = linux_only

PROBE = """
import json, os, socket, subprocess, sys
from pathlib import Path
from jax2tflite.execution.linux.confinement import confine

root, port, neighbour = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
protections = confine(root / "job", [root / "input"])
attempts = {
    "write in the folder": lambda: (root / "job/result").write_text("x"),
    "read an input": lambda: (root / "input").read_text(),
    "start an interpreter": lambda: subprocess.check_call([sys.executable, "-c", "import jax2tflite.schemas, numpy"]),
    "write an input": lambda: (root / "input").write_text("x"),
    "read another file": lambda: (root / "other").read_text(),
    "write elsewhere": lambda: (root / "new").write_text("x"),
    "link out of the folder": lambda: (root / "job/model").symlink_to(root / "other"),
    "read another environment": lambda: Path(f"/proc/{neighbour}/environ").read_bytes(),
    "connect": lambda: socket.create_connection(("127.0.0.1", port)),
    "signal": lambda: os.kill(neighbour, 0),
}
refused = []
for name, attempt in attempts.items():
    try:
        attempt()
    except PermissionError:
        refused.append(name)
print(json.dumps([protections.model_dump(), refused]))
"""


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    root = tmp_path_factory.mktemp("confinement")
    (root / "job").mkdir()
    for name in "input", "other":
        (root / name).write_text(name)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as neighbour,
    ):
        command = [sys.executable, "-c", PROBE, root, str(server.getsockname()[1]), str(neighbour.pid)]
        return json.loads(subprocess.check_output(command, cwd=root / "job"))


@pytest.mark.parametrize(
    ("protection", "attempts"),
    [
        ("files", ["write an input", "read another file", "write elsewhere", "link out of the folder"]),
        ("files", ["read another environment"]),
        ("network", ["connect"]),
        ("signals", ["signal"]),
    ],
)
def test_a_protection_that_is_on_holds(probed, protection, attempts):
    protections, refused = probed
    needs(protections[protection], f"a kernel that can confine {protection}")
    assert set(attempts) <= set(refused)


def test_a_job_can_still_do_its_work(probed):
    assert not {"write in the folder", "read an input", "start an interpreter"} & set(probed[1])


def test_readyz_says_which_are_on(probed, service):
    assert service.http.get("/readyz").json()["protections"] == probed[0]
