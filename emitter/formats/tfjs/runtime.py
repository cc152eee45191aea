"""TF.js under Node, as a runtime of the parity check."""

import base64
import dataclasses
from collections.abc import Mapping

import numpy as np

from jax2tflite.emitter.formats.plain.runtime import InTensorFlow
from jax2tflite.emitter.formats.tfjs.rewrites import tfjs_type
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.runtimes import Worker


@dataclasses.dataclass
class TfJsRuntime:
    """Passes tensors in TF.js's three types to an unpacked model. Without Node, TensorFlow runs the same graph."""

    name: str
    engine: Worker | InTensorFlow
    folder: str
    is_decisive, keeps_infinity, most_samples = True, True, None

    @property
    def description(self) -> str:
        if isinstance(self.engine, Worker):
            return f"TF.js {self.engine.version}, with its CPU back end"
        return f"{self.engine.description}, in place of TF.js"

    def run(self, entry: Entry, inputs: Mapping[str, Array]) -> dict[str, Array]:
        given = {port.name: np.asarray(inputs[port.name], tfjs_type(port.dtype)) for port in entry.inputs}
        got = self._in_node(self.engine, given) if isinstance(self.engine, Worker) else self.engine.run(entry, given)
        results = ((port, got[port.name]) for port in entry.outputs)
        return {port.name: x.astype(port.dtype) if x.dtype == tfjs_type(port.dtype) else x for port, x in results}

    def _in_node(self, worker: Worker, inputs: Mapping[str, Array]) -> dict[str, Array]:
        tensors = {
            name: {"dtype": x.dtype.name, "shape": x.shape, "data": base64.b64encode(x.tobytes()).decode()}
            for name, x in inputs.items()
        }
        outputs = worker.request(model=self.folder, inputs=tensors)["outputs"]
        return {name: np.ndarray(x["shape"], x["dtype"], base64.b64decode(x["data"])) for name, x in outputs.items()}
