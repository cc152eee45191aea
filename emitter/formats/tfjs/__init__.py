"""A TF.js graph model in a zip: `model.json`, and the weights in shards."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.json_format import MessageToDict, ParseDict
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from jax2tflite.emitter.backends.tensorflow.graph import spec
from jax2tflite.emitter.formats.plain import PlainFormat
from jax2tflite.emitter.formats.plain.frozen import Frozen, freeze
from jax2tflite.emitter.formats.plain.runtime import InTensorFlow
from jax2tflite.emitter.formats.tfjs import rewrites
from jax2tflite.emitter.formats.tfjs.runtime import TfJsRuntime
from jax2tflite.emitter.ir import Array, Program, Value
from jax2tflite.emitter.runtimes import Worker
from jax2tflite.files import archives
from jax2tflite.schemas import Report

SHARD_BYTES = 4 * 2**20
"""Small enough for a browser to cache."""

TFJS = "JAX2TFLITE_TFJS"
_WITHOUT_NODE = (
    "TF.js itself did not run this model; TensorFlow ran the graph and the weights in its files. For a check in TF.js, "
    f"put Node on the PATH, and set {TFJS} to the folder whose node_modules holds @tensorflow/tfjs."
)


class TfJs(PlainFormat):
    rewrite = staticmethod(rewrites.adapt)

    def save(self, programs: list[Program]) -> None:
        frozen, program = freeze(programs, "tfjs"), programs[0]
        for position, function in enumerate(frozen.graph.library.function):
            _localize(function, f"function{position}")
        for node in (node for node in frozen.graph.node if node.op == "Placeholder"):
            for axis in node.attr["shape"].shape.dim:
                axis.size = axis.size or -1  # JSON leaves a 0 out, which TF.js reads as NaN
        weights = _taken_out(frozen)
        described = [{"name": name, "shape": x.shape, "dtype": x.dtype.name} for name, x in weights.items()]
        model = {
            "format": "graph-model",
            "convertedBy": "jax2tflite",
            "signature": {
                "inputs": _ports(program.inputs, frozen.inputs),
                "outputs": _ports(program.outputs, frozen.outputs),
            },
            "userDefinedMetadata": {"structuredOutputKeys": list(program.outputs)},  # `predict` then gives them by name
            "modelTopology": json.loads(json.dumps(MessageToDict(frozen.graph), sort_keys=True)),
            "weightsManifest": [{"paths": _write_shards(weights.values(), self.scratch), "weights": described}],
        }
        (self.scratch / "model.json").write_bytes(json.dumps(model, separators=(",", ":")).encode())
        archives.pack(self.scratch, self.output)

    def check(self, report: Report) -> None:
        folder = self.unzipped()
        if (node := shutil.which("node")) and (packages := os.environ.get(TFJS)):
            package, script = Path(packages, "node_modules/@tensorflow/tfjs"), Path(__file__).with_name("worker.js")
            worker = Worker([node, str(script)], str(package.absolute()), self.limits.run_seconds, setting=TFJS)
            self.parity.callback(worker.close)
            self.parity.check(report, [TfJsRuntime("tfjs", worker, str(folder))])
        else:
            graph, signature = _read(folder)
            session = InTensorFlow(self.parity, graph, {self.entries[0].name: signature})
            self.parity.check(report, [TfJsRuntime(session.name, session, str(folder))])
            report.notes.append(_WITHOUT_NODE)


def _read(folder: Path) -> tuple[Any, Any]:
    """The GraphDef and the SignatureDef that an unpacked model stands for."""
    model = json.loads((folder / "model.json").read_bytes())
    graph, (manifest,) = ParseDict(model["modelTopology"], tf.compat.v1.GraphDef()), model["weightsManifest"]
    nodes = {node.name: node for node in _nodes(graph)}
    content, offset = b"".join((folder / name).read_bytes() for name in manifest["paths"]), 0
    for weight in manifest["weights"]:
        array = np.ndarray(weight["shape"], weight["dtype"], content, offset)
        nodes[weight["name"]].attr["value"].tensor.CopyFrom(tf.make_tensor_proto(array))
        offset += array.nbytes
    for node in nodes.values():
        node.input[:] = [name.replace(":indices:1", ":indices:0") for name in node.input]
    return graph, ParseDict(model["signature"], SignatureDef())


def _nodes(graph: Any) -> list[Any]:
    return [*graph.node, *(node for function in graph.library.function for node in function.node_def)]


def _ports(values: Mapping[str, Value], nodes: Mapping[str, str]) -> dict[str, Any]:
    def info(x: Value, node: str) -> Any:
        dtype, shape = tf.as_dtype(x.dtype).as_datatype_enum, spec(x).shape.as_proto()
        return MessageToDict(tf.compat.v1.TensorInfo(name=f"{node}:0", dtype=dtype, tensor_shape=shape))

    return {name: info(x, nodes[name]) for name, x in values.items()}


def _localize(function: Any, scope: str) -> None:
    """TF.js keeps all constants in one table, so their names must differ between functions.

    It also goes by the number alone in `node:indices:0`, which would give it TopKV2's values.
    """
    own = {node.name for node in function.node_def}

    def scoped(reference: str) -> str:
        is_own = reference.split(":")[0] in own
        return f"{scope}/{reference}".replace(":indices:0", ":indices:1") if is_own else reference

    for node in function.node_def:
        node.name = scoped(node.name)
        node.input[:] = map(scoped, list(node.input))
    for name, reference in list(function.ret.items()):
        function.ret[name] = scoped(reference)


def _taken_out(frozen: Frozen) -> dict[str, Array]:
    """Removes every constant's value from the graph, where TF.js would not read it, and returns them by node."""
    weights = {}
    for node in (node for node in _nodes(frozen.graph) if node.op == "Const"):
        is_large = node.name in frozen.weights
        weights[node.name] = frozen.weights[node.name] if is_large else tf.make_ndarray(node.attr["value"].tensor)
        del node.attr["value"]
    return weights


def _write_shards(arrays: Iterable[Array], folder: Path) -> list[str]:
    content = memoryview(b"".join(array.tobytes() for array in arrays))
    starts = range(0, len(content), SHARD_BYTES)
    names = [f"group1-shard{number}of{len(starts)}.bin" for number, _ in enumerate(starts, 1)]
    for name, start in zip(names, starts):
        (folder / name).write_bytes(content[start : start + SHARD_BYTES])
    return names


FORMAT = TfJs
