"""The parity check's `Runtime`s for these formats. Each runs the very file that the user gets."""

import base64
import contextlib
import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from jax2tflite.emitter.formats import graph_def, tfjs
from jax2tflite.emitter.formats.tfjs.rewrites import held_as
from jax2tflite.emitter.frontend.entry import Entry, Port
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.runtimes import RunFailed, Worker
from jax2tflite.files.scratch import scratch_folder

TFJS = "JAX2TFLITE_TFJS"

_WITHOUT_NODE = (
    "TF.js itself did not run this model; TensorFlow ran the graph and the weights in its files. For a check in TF.js, "
    f"put Node on the PATH, and set {TFJS} to the folder whose node_modules holds @tensorflow/tfjs."
)


class Runner:
    name: str
    is_decisive = keeps_infinity = True
    most_samples = None

    def __init__(self, format_name: str) -> None:
        self._format = format_name
        self.notes: list[str] = []

    @property
    def description(self) -> str:
        raise NotImplementedError

    def run(self, entry: Entry, inputs: Mapping[str, Array]) -> dict[str, Array]:
        got = self._run(entry, {port.name: np.asarray(inputs[port.name], self._type(port)) for port in entry.inputs})
        results = ((port, np.asarray(got[port.name])) for port in entry.outputs)
        return {port.name: x.astype(port.dtype) if x.dtype == self._type(port) else x for port, x in results}

    def close(self) -> None:
        raise NotImplementedError

    def _type(self, port: Port) -> Any:
        return held_as(port.dtype) if self._format == "tfjs" else port.dtype

    def _run(self, entry: Entry, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        raise NotImplementedError


class InTensorFlow(Runner):
    """A session, as in TF Serving.

    It is in this process: one that a confined job starts may not read its own /proc/self, and TensorFlow then aborts.
    """

    name = "tensorflow"

    def __init__(self, format_name: str, model: Path, seconds: float) -> None:
        super().__init__(format_name)
        self._seconds, self._session = seconds, tf.compat.v1.Session(graph=tf.Graph())
        self._signatures: Mapping[str, Any] = {}
        with self._session.graph.as_default():
            if format_name == "saved_model":
                self._signatures = tf.compat.v1.saved_model.load(self._session, ["serve"], str(model)).signature_def
            elif format_name == "graph_def":
                tf.import_graph_def(tf.compat.v1.GraphDef.FromString(model.read_bytes()), name="")
            else:
                graph, self._only_signature = tfjs.read(model)
                tf.import_graph_def(graph, name="")
                self.notes.append(_WITHOUT_NODE)

    @property
    def description(self) -> str:
        return f"TensorFlow {tf.__version__}" + (", in place of TF.js" if self._format == "tfjs" else "")

    def close(self) -> None:
        self._session.close()

    def _run(self, entry: Entry, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        feeds, fetches = self._tensors(entry)
        options = tf.compat.v1.RunOptions(timeout_in_ms=int(1000 * self._seconds))
        try:
            return dict(self._session.run(fetches, {feeds[name]: x for name, x in inputs.items()}, options))
        except tf.errors.DeadlineExceededError:
            raise RunFailed("hang", f"had not finished after {self._seconds:g} s") from None
        except tf.errors.OpError as error:
            cause = error.__context__.message if isinstance(error.__context__, tf.errors.OpError) else error.message
            raise RunFailed("error", f"does not run: {' '.join(cause.split())[:300].rstrip('.')}") from None

    def _tensors(self, entry: Entry) -> list[dict[str, str]]:
        """The tensor of each input, and of each output."""
        if self._format == "graph_def":
            inputs, outputs = ([port.name for port in ports] for ports in (entry.inputs, entry.outputs))
            nodes = zip(inputs, inputs), zip(outputs, graph_def.output_nodes(inputs, outputs))
            return [{name: f"{node}:0" for name, node in side} for side in nodes]
        signature = self._only_signature if self._format == "tfjs" else self._signatures[entry.name]
        return [{name: x.name for name, x in side.items()} for side in (signature.inputs, signature.outputs)]


class InNode(Runner):
    name = "tfjs"

    def __init__(self, node: str, packages: Path, model: Path, seconds: float) -> None:
        super().__init__("tfjs")
        package, script = packages / "node_modules/@tensorflow/tfjs", Path(tfjs.__file__).with_name("worker.js")
        self._model, self._worker = model, Worker([node, str(script)], str(package.absolute()), seconds, setting=TFJS)

    @property
    def description(self) -> str:
        return f"TF.js {self._worker.version}, with its CPU back end"

    def close(self) -> None:
        self._worker.close()

    def _run(self, entry: Entry, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        tensors = {
            name: {"dtype": x.dtype.name, "shape": x.shape, "data": base64.b64encode(x.tobytes()).decode()}
            for name, x in inputs.items()
        }
        outputs = self._worker.request(model=str(self._model), inputs=tensors)["outputs"]
        return {name: np.ndarray(x["shape"], x["dtype"], base64.b64decode(x["data"])) for name, x in outputs.items()}


@contextlib.contextmanager
def opened(format_name: str, model: Path, seconds: float) -> Iterator[Runner]:
    node, packages = shutil.which("node"), os.environ.get(TFJS)
    with scratch_folder() as folder:
        if format_name != "graph_def":
            with zipfile.ZipFile(model) as archive:
                archive.extractall(folder)
            model = Path(folder)
        if format_name == "tfjs" and node and packages:
            runner: Runner = InNode(node, Path(packages), model, seconds)
        else:
            runner = InTensorFlow(format_name, model, seconds)
        with contextlib.closing(runner):
            yield runner
