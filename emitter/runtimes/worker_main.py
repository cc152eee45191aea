"""The main loop of a worker, a process that runs models and may crash or hang without harm.

    worker_main.py SCRIPT PACKAGE

It may run under the Python of tflite-runtime, so it needs only NumPy. Each line of its input is a request in JSON, and
each line of its output an answer. Arrays pass through an .npz file. SCRIPT defines two functions: `start(package)`
imports the runtime and returns its version, and `load(package, request)` returns a model, whose `run(arrays, request)`
returns the output arrays and the answer.
"""

import contextlib
import faulthandler
import json
import os
import runpy
import sys
from typing import Any

import numpy as np


def _run(model: Any, request: dict[str, Any]) -> Any:
    with np.load(request["arrays"]) as archive:
        inputs = [archive[f"arr_{i}"] for i in range(len(archive))]
    outputs, answer = model.run(inputs, request)
    np.savez(request["arrays"], *outputs)
    return answer


def main(path: str, package: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # kernels print to stdout
    script, model, loaded = runpy.run_path(path), None, None
    print(json.dumps({"version": script["start"](package)}), file=answers)
    for request in map(json.loads, sys.stdin):
        faulthandler.dump_traceback_later(request["seconds"], exit=True)  # works even while native code holds the GIL
        try:
            if loaded != (wanted := (request["model"], request.get("mode"))):
                model = None  # freed first, so that two models are never in memory together
                model, loaded = script["load"](package, request), wanted
            answer = _run(model, request) if "arrays" in request else {}
        except (RuntimeError, ValueError) as error:
            loaded, answer = None, {"error": str(error)}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError, KeyboardInterrupt):
        main(*sys.argv[1:])
