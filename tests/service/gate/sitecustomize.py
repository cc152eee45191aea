"""Loaded through PYTHONPATH. A job whose process is forked while the gate is closed stops as its first stage begins."""

import os
import signal
import sys

# The second entry of the path, which unlike a variable of our own reaches the forkserver.
GATE = os.path.join(os.environ["PYTHONPATH"].split(os.pathsep)[1], "closed")


def stop_at_first_stage(event, arguments):
    if event == "open" and arguments[0] == "stages" and not os.path.exists("stages"):
        os.kill(os.getpid(), signal.SIGSTOP)


os.register_at_fork(after_in_child=lambda: os.path.exists(GATE) and sys.addaudithook(stop_at_first_stage))
