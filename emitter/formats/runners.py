"""What runs these formats for the parity check. Each is given the very file that the user gets."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import json
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from emitter.entry import Entry, Port
from emitter.formats.for_tfjs import held_as
from emitter.formats.graph_def import output_nodes
from emitter.ir.graph import Array
from emitter.parity.runtimes import Worker

TFJS = "JAX2TFLITE_TFJS"

_HERE = Path(__file__).parent
_WITHOUT_NODE = (
    "TF.js itself did not run this model; TensorFlow ran the graph and the weights in its files. For a check in TF.js, "
    f"put Node on the PATH, and set {TFJS} to the folder whose node_modules holds @tensorflow/tfjs."
)


@dataclasses.dataclass
class Runner:
    """A parity `Runtime` for a model that need not be written yet."""

    format: str
    model: Path
    worker: Worker
    folder: Path
    is_decisive: ClassVar[bool] = True
    keeps_infinity: ClassVar[bool] = True

    @cached_property
    def unpacked(self) -> Path:
        if self.format == "graph_def":
            return self.model
        with zipfile.ZipFile(self.model) as archive:
            archive.extractall(self.folder / "model")
        return self.folder / "model"

    @property
    def notes(self) -> list[str]:
        return []

    def run(self, entry: Entry, inputs: Mapping[str, Array]) -> dict[str, Array]:
        arrays = [np.asarray(inputs[port.name], self._stored_as(port)) for port in entry.inputs]
        results = zip(entry.outputs, self._run(entry, arrays), strict=True)
        return {port.name: x.astype(port.dtype) if x.dtype == self._stored_as(port) else x for port, x in results}

    def _stored_as(self, port: Port) -> Any:
        return held_as(port.dtype) if self.format == "tfjs" else port.dtype

    def _run(self, entry: Entry, arrays: list[Array]) -> list[Array]:
        raise NotImplementedError


class InTensorFlow(Runner):
    name = "tensorflow"

    @property
    def description(self) -> str:
        return f"TensorFlow {self.worker.version}" + (", in place of TF.js" if self.format == "tfjs" else "")

    @property
    def notes(self) -> list[str]:
        return [_WITHOUT_NODE] if self.format == "tfjs" else []

    def _run(self, entry: Entry, arrays: list[Array]) -> list[Array]:
        path, (inputs, outputs) = self.folder / "arrays.npz", self._tensors(entry)
        np.savez(path, *arrays)
        model = {"format": self.format, "model": str(self.unpacked), "signature": entry.name}
        self.worker.request(**model, inputs=inputs, outputs=outputs, arrays=str(path))
        with np.load(path) as archive:
            return [archive[f"arr_{i}"] for i in range(len(outputs))]

    def _tensors(self, entry: Entry) -> tuple[list[str], list[str]]:
        """What the model calls its inputs and its outputs."""
        inputs, outputs = ([port.name for port in ports] for ports in (entry.inputs, entry.outputs))
        if self.format == "graph_def":
            return [f"{name}:0" for name in inputs], [f"{name}:0" for name in output_nodes(inputs, outputs)]
        if self.format == "tfjs":
            ports = json.loads((self.unpacked / "model.json").read_text())["signature"]
            return [ports["inputs"][x]["name"] for x in inputs], [ports["outputs"][x]["name"] for x in outputs]
        return inputs, outputs


class InNode(Runner):
    name = "tfjs"

    @property
    def description(self) -> str:
        return f"TF.js {self.worker.version}, with its CPU back end"

    def _run(self, entry: Entry, arrays: list[Array]) -> list[Array]:
        inputs = {
            port.name: {"dtype": x.dtype.name, "shape": x.shape, "data": base64.b64encode(x.tobytes()).decode()}
            for port, x in zip(entry.inputs, arrays)
        }
        outputs = self.worker.request(model=str(self.unpacked), inputs=inputs)["outputs"]
        tensors = (outputs[port.name] for port in entry.outputs)
        return [np.ndarray(x["shape"], x["dtype"], base64.b64decode(x["data"])) for x in tensors]


@contextlib.contextmanager
def started(format_name: str, model: Path, seconds: float) -> Iterator[InTensorFlow | InNode]:
    """The runtime loads from now on, while the model is being written."""
    node, packages = shutil.which("node"), os.environ.get(TFJS)
    kind: type[InTensorFlow | InNode]
    if format_name == "tfjs" and node and packages:
        package = Path(packages, "node_modules", "@tensorflow", "tfjs").absolute()
        kind, worker = InNode, Worker([node], str(package), seconds, _HERE / "tfjs_worker.js")
    else:
        kind = InTensorFlow
        worker = Worker([sys.executable, "-P"], "tensorflow", seconds, _HERE / "tensorflow_worker.py")
    with contextlib.closing(worker), tempfile.TemporaryDirectory(prefix="parity-") as folder:
        yield kind(format_name, model, worker, Path(folder))
