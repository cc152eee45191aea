"""A converted model, which is called like the function that it was made from."""

from __future__ import annotations

import mmap
import os
import shutil
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray

from jax2tflite.api.report import Report
from jax2tflite.api.trees import Trees, as_array, flattened
from jax2tflite.files.outputs import Output, deliver
from jax2tflite.reports.snippets import name_files
from jax2tflite.schemas.problem import InvalidOption
from jax2tflite.schemas.signature import RENAMED_INPUTS, RESET
from jax2tflite.schemas.task import MODEL


class Model:
    """`convert` makes one. Its file is temporary until it is saved."""

    def __init__(self, storage: TemporaryDirectory[str], report: Report, trees: Mapping[str, Trees | None]) -> None:
        self._storage, self.trees = storage, trees
        self.path = Path(storage.name, MODEL)
        self.report = report

    def save(self, path: str | os.PathLike[str]) -> Path:
        deliver([(self.path, Output(path := Path(path)))], shutil.copyfile)
        name_files(self.report, self.report.artifacts, path.name)  # The report's code then loads this file.
        return path

    def __bytes__(self) -> bytes:
        return self.path.read_bytes()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model in LiteRT's interpreter, on the function's arguments other than its weights and state."""
        first, *others = self.trees
        if others:
            raise TypeError(f"The model has several signatures. Call one, as `model.signatures[{first!r}](...)`.")
        return self.signatures[first](*args, **kwargs)

    def reset(self) -> None:
        """Return the state that the model keeps to its initial value. Without state, it does nothing."""
        if self.report.state:
            self.signatures[RESET]()

    @cached_property
    def signatures(self) -> Mapping[str, Signature]:
        if (form := self.report.options.get("format", "tflite")) != "tflite":
            raise InvalidOption(f"Only a .tflite can be called here, and not format={form}. Save it, and load that.")
        if self.report.npu and self.report.npu.is_compiled:
            raise InvalidOption("A model that Vela compiled runs only on its NPU. Convert without `npu_compile`.")
        # By path, the only way to load a model of over 2 GB.
        interpreter, lock = Interpreter(str(self.path)), threading.Lock()
        kept = {x.name: x.kept_results for x in self.report.signatures}
        return {
            name: Signature(
                interpreter.get_signature_runner(name), lock, inputs, outputs, self.trees.get(name), kept.get(name, ())
            )
            for name, inputs, outputs in _declared(self.path)
        }

    def __repr__(self) -> str:
        functions = ", ".join(self.report.functions.values())
        return f"<Model of {functions}: {self.path.stat().st_size:,} bytes, parity {self.report.verdict}>"

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


class Signature:
    """One entry point. Without the function's pytrees, it takes inputs by position or name, and gives a dict."""

    def __init__(
        self,
        runner: Any,
        lock: threading.Lock,
        inputs: Sequence[str],
        outputs: Sequence[str],
        trees: Trees | None,
        kept: Sequence[int],
    ) -> None:
        """`kept` are the positions of the function's results that go to the model's variables."""
        self._runner, self._lock, self._trees, self._kept = runner, lock, trees, kept
        self.inputs, self.outputs = inputs, outputs
        self._takes, self._gives = runner.get_input_details(), runner.get_output_details()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = {name: _stored(name, x, self._takes[name]) for name, x in self._by_name(args, kwargs).items()}
        with self._lock:  # An interpreter has one set of tensors.
            found = self._runner(**inputs)
        outputs = {name: _real(found[name], self._gives[name]) for name in self.outputs}
        return self._trees.results(list(outputs.values()), self._kept) if self._trees else outputs

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        """Positional arguments come first among the inputs, and keyword arguments last. Any input may be named."""
        args, kwargs = self._trees.without_statics(args, kwargs) if self._trees else (args, kwargs)
        keywords = {name: x for name, x in kwargs.items() if self._trees and name in self._trees.keyword}
        named = [(RENAMED_INPUTS.get(name, name), as_array(x)) for name, x in kwargs.items() if name not in keywords]
        first, last = flattened(args), flattened(keywords)
        given = dict([*zip(self.inputs, first), *named, *zip(reversed(self.inputs), reversed(last))])
        is_complete = given.keys() == set(self.inputs) and len(given) == len(first) + len(named) + len(last)
        if not is_complete or (self._trees and not self._trees.takes(args, keywords)):
            function = f" The function took {self._trees}; leave out weights and internal state." if self._trees else ""
            raise TypeError(f"The arguments do not make up the inputs ({', '.join(self.inputs)}).{function}")
        return given


def _declared(path: Path) -> list[tuple[str, list[str], list[str]]]:
    """Each signature's name, inputs and outputs. The file has them in the order of the leaves; LiteRT sorts them."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        model = schema.Model.GetRootAs(content)
        found = [schema.SignatureDefT.InitFromObj(model.SignatureDefs(i)) for i in range(model.SignatureDefsLength())]
    return [(each.signatureKey.decode(), _names(each.inputs), _names(each.outputs)) for each in found]


def _names(tensors: Sequence[Any] | None) -> list[str]:
    return [x.name.decode() for x in tensors or ()]


def _stored(name: str, x: NDArray[Any], tensor: Mapping[str, Any]) -> NDArray[Any]:
    """Cast an input to the tensor's type, quantized by its scale and zero point if it has them."""
    shape, dtype, (scale, zero) = tensor["shape_signature"].tolist(), np.dtype(tensor["dtype"]), tensor["quantization"]
    if x.ndim != len(shape) or any(size not in (-1, actual) for size, actual in zip(shape, x.shape)):
        raise ValueError(
            f"{name} has the shape {list(x.shape)}, and the model takes {shape}. To vary it, convert with `shapes`."
        )
    if scale and dtype.kind == "i":
        x = np.clip(np.rint(x.astype(np.float32) / scale) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
    stored = x.astype(dtype, copy=False)
    if dtype.kind in "biu" and not np.array_equal(stored, x):
        raise ValueError(f"{name} is {x.dtype}, with values that the model's {dtype} cannot hold.")
    return stored


def _real(x: NDArray[Any], tensor: Mapping[str, Any]) -> NDArray[Any]:
    scale, zero = tensor["quantization"]
    return np.asarray((x.astype(np.float32) - zero) * scale if scale and x.dtype.kind == "i" else x)
