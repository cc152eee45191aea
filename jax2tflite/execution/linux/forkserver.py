"""A process that loads the libraries of one back end, named by its argument, and forks a child per task.

multiprocessing has a forkserver too, but it inherits the service's environment, so that its children would hold the
secrets in their memory, and it speaks pickle.

Standard input is a Unix socket. Each request on it is one byte with a new socket attached, on which the launcher has
written a folder's path; the answers there are two lines, the child's id and later its exit status.
"""

import contextlib
import gc
import importlib
import multiprocessing.connection
import os
import socket
import sys
from pathlib import Path

from jax2tflite import emitter
from jax2tflite.execution.linux import confinement
from jax2tflite.execution.linux.fork import ForkedChild

_TENSORFLOW = "jax2tflite.emitter.backends.tensorflow.converter"


def main(backend: str) -> None:
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    gc.disable()  # Loading makes many objects, and almost no garbage.
    for module in [*emitter.PRELOAD, _TENSORFLOW] if backend == "tf" else emitter.PRELOAD:
        importlib.import_module(module)
    gc.freeze()  # Or each child's collector would walk, and so copy, every page of the libraries' objects.
    gc.enable()
    _announce(control)
    _serve(control)
    os._exit(0)


def _announce(control: socket.socket) -> None:
    """Send the protections that children get, found by applying them in a probe process."""
    if not (probe := os.fork()):
        protections = confinement.confine(Path(os.devnull))
        control.sendall(protections.model_dump_json().encode() + b"\n")
        os._exit(0)
    if os.waitpid(probe, 0)[1]:
        sys.exit("A child could not confine itself.")


def _serve(control: socket.socket) -> None:
    """Fork on request until the control socket closes, and then kill the remaining children."""
    running: dict[ForkedChild, socket.socket] = {}
    while True:
        ready = multiprocessing.connection.wait([control, *(child.process.sentinel for child in running)])
        for child in [child for child in running if child.process.sentinel in ready]:
            _reap(child, running.pop(child))
        if control in ready:
            _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
            if not descriptors:
                break
            channel = socket.socket(fileno=descriptors[0])
            child = ForkedChild(Path(os.fsdecode(channel.recv(4096))), [control, channel, *running.values()])
            running[child] = channel
            _answer(channel, child.process.pid)
    for child, channel in running.items():
        _reap(child, channel)


def _reap(child: ForkedChild, channel: socket.socket) -> None:
    child.kill()
    with channel:
        _answer(channel, child.process.exitcode)
    child.process.close()


def _answer(channel: socket.socket, number: int | None) -> None:
    with contextlib.suppress(ConnectionError):
        channel.sendall(f"{number}\n".encode())


if __name__ == "__main__":
    main(sys.argv[1])
