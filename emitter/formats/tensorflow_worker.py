"""Runs an unpacked model in TensorFlow, for `runners`, in a process that cannot import JAX.

This is a script. Each line of its input is a request in JSON, and each line of its output an answer. Arrays pass
through an .npz.
"""

from __future__ import annotations

import json
import signal
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

if __name__ == "__main__":
    sys.modules.update(jax=None, jaxlib=None)  # type: ignore[call-overload]

import tensorflow as tf
from google.protobuf.json_format import ParseDict

_saved_model = cache(tf.saved_model.load)


@cache
def _session(format_name: str, path: str) -> Any:
    frozen = (
        _from_tfjs(Path(path)) if format_name == "tfjs" else tf.compat.v1.GraphDef.FromString(Path(path).read_bytes())
    )
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen, name="")
    return tf.compat.v1.Session(graph=graph)


def _from_tfjs(folder: Path) -> Any:
    """The GraphDef that a TF.js model stands for."""
    model = json.loads((folder / "model.json").read_text())
    graph, (manifest,) = ParseDict(model["modelTopology"], tf.compat.v1.GraphDef()), model["weightsManifest"]
    nodes = {node.name: node for node in (*graph.node, *(x for each in graph.library.function for x in each.node_def))}
    content, offset = b"".join((folder / name).read_bytes() for name in manifest["paths"]), 0
    for weight in manifest["weights"]:
        array = np.ndarray(weight["shape"], weight["dtype"], content, offset)
        nodes[weight["name"]].attr["value"].tensor.CopyFrom(tf.make_tensor_proto(array))
        offset += array.nbytes
    for node in nodes.values():
        node.input[:] = [name.replace(":indices:1", ":indices:0") for name in node.input]
    return graph


def _run(request: dict[str, Any], inputs: dict[str, Any]) -> list[Any]:
    if request["format"] == "saved_model":
        function = _saved_model(request["model"]).signatures[request["signature"]]
        results = function(**{name: tf.constant(array) for name, array in inputs.items()})
        return [results[name].numpy() for name in request["outputs"]]
    return list(_session(request["format"], request["model"]).run(request["outputs"], inputs))


def main() -> None:
    print(json.dumps({"version": tf.__version__}), flush=True)
    for request in map(json.loads, sys.stdin):
        answer = {}
        with np.load(request["arrays"]) as archive:
            inputs = {name: archive[f"arr_{i}"] for i, name in enumerate(request["inputs"])}
        signal.setitimer(signal.ITIMER_REAL, request["seconds"])
        try:
            np.savez(request["arrays"], *_run(request, inputs))
        except (tf.errors.OpError, ValueError) as error:
            answer["error"] = str(error).strip().rpartition("\n\n")[2]  # the cause follows a Python traceback
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
