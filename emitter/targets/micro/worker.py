"""Runs a model once in TFLite Micro, in a process that may crash. This is a script.

    micro_worker.py MODEL ARENA_BYTES [ARRAYS.npz OUTPUT_COUNT]

The .npz holds the inputs, and afterwards the outputs. Without one, it only prints the use of the arena.
"""

import sys

import numpy as np


def main(model: str, arena: str, arrays: str = "", outputs: str = "0") -> None:
    from tflite_micro import runtime

    interpreter = runtime.Interpreter.from_file(model, arena_size=int(arena))
    if not arrays:
        interpreter.print_allocations()
        return
    with np.load(arrays) as archive:
        for index in range(len(archive)):
            interpreter.set_input(archive[f"arr_{index}"], index)
    interpreter.invoke()
    np.savez(arrays, *(interpreter.get_output(index) for index in range(int(outputs))))


if __name__ == "__main__":
    main(*sys.argv[1:])
