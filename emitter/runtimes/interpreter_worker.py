"""The TFLite interpreters and LiteRT's `CompiledModel`, as a script for `worker_main`."""

import importlib
import math
import time
from typing import Any

import numpy as np

_MOST_REPEATS = 20
# A model runs on the calling thread, whose CPU time does not grow while it waits for a core on a busy machine.
# Some systems count CPU time in ticks of many milliseconds, and there only the wall clock is of use.
_clock = time.thread_time if time.thread_time() < time.thread_time() < time.thread_time() else time.perf_counter


class _Model:
    """Calls the interpreter's C wrapper directly, since the signature runner cannot pass empty or unnamed tensors."""

    def __init__(self, package: str, path: str, mode: str) -> None:
        api = importlib.import_module(f"{package}.interpreter")
        resolvers = api.OpResolverType
        kernels = resolvers.AUTO if mode == "xnnpack" else resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self.interpreter = api.Interpreter(model_path=path, num_threads=1, experimental_op_resolver_type=kernels)
        self.wrapper = self.interpreter._interpreter

    def feed(self, subgraph: int, arrays: dict[int, Any]) -> None:
        for index, array in arrays.items():
            if tuple(self.wrapper.TensorSize(index, subgraph)) != array.shape:
                self.wrapper.ResizeInputTensor(index, np.array(array.shape, np.int32), True, subgraph)
        self.wrapper.AllocateTensors(subgraph)
        for index, array in arrays.items():
            if array.size:
                self._write(subgraph, index, array)

    def _write(self, subgraph: int, index: int, array: Any) -> None:
        dtype = self.wrapper.TensorType(index, subgraph)
        scale, zero = self.wrapper.TensorQuantization(index, subgraph)
        if scale and array.dtype.kind == "f" and np.dtype(dtype).kind in "iu":
            array = np.clip(np.rint(array / scale) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
        if dtype == np.uint16 and array.ndim:  # tflite-runtime's SetTensor rejects these
            self.wrapper.tensor(self.wrapper, index, subgraph)[...] = array
        else:
            self.wrapper.SetTensor(index, np.asarray(array, dtype), subgraph)

    def read(self, subgraph: int, index: int) -> Any:
        shape = self.wrapper.TensorSize(index, subgraph)
        if not shape.all():
            return np.zeros(shape, self.wrapper.TensorType(index, subgraph))
        array = np.asarray(self.wrapper.GetTensor(index, subgraph))
        scale, zero = self.wrapper.TensorQuantization(index, subgraph)
        return np.asarray((array.astype(np.float32) - zero) * scale) if scale and array.dtype.kind in "iu" else array

    def invoke(self, subgraph: int) -> float:
        started = _clock()
        self.wrapper.Invoke(subgraph)
        return _clock() - started

    def shapes(self, subgraph: int, count: int) -> list[list[int]]:
        return [self.wrapper.TensorSize(index, subgraph).tolist() for index in range(count)]

    def partitions(self) -> list[list[list[int]]]:
        """The inputs and the outputs of each part of the first subgraph that a delegate took."""
        nodes = [i for i in range(self.wrapper.NumNodes()) if self.wrapper.NodeName(i) == "DELEGATE"]
        return [[self.wrapper.NodeInputs(i).tolist(), self.wrapper.NodeOutputs(i).tolist()] for i in nodes]

    def run(self, arrays: list[Any], request: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        if "tensors" in request:  # a question about the last run
            return [], {"shapes": [self.shapes(*each) for each in enumerate(request["tensors"])]}
        subgraph, inputs = request["subgraph"], dict(zip(request["inputs"], arrays))
        for index in request["ones"]:
            inputs[index] = np.ones(self.wrapper.TensorSize(index, subgraph), self.wrapper.TensorType(index, subgraph))
        times: list[float] = []
        while not times or (sum(times) < request["timing_seconds"] and len(times) < _MOST_REPEATS):
            self.feed(subgraph, inputs)  # a run may overwrite its inputs
            times.append(self.invoke(subgraph))
        outputs = [self.read(subgraph, index) for index in request["outputs"]]
        shapes = self.shapes(subgraph, request["shapes"])
        return outputs, {"times": times, "partitions": self.partitions(), "shapes": shapes}


class _CompiledModel:
    """LiteRT's current API, which takes tensors by name and writes into the caller's buffers.

    Its Python binding knows few types, so every tensor passes as bytes.
    """

    def __init__(self, path: str, mode: str) -> None:
        api = importlib.import_module("ai_edge_litert.compiled_model")
        hardware = {"cpu": api.HardwareAccelerator.CPU, "gpu": api.HardwareAccelerator.GPU}
        options = api.Options(api.HardwareAccelerator(sum(hardware.get(word, 0) for word in mode.split())))
        options.cpu_options.num_threads = 1
        if "gpu" in mode:
            options.gpu_options.enforce_f32 = "float32" in mode
        self.model = api.CompiledModel.from_file(path, options=options)
        self.late: dict[tuple[str, str], Any] = {}
        self.largest: dict[tuple[str, str], int] = {}

    def run(self, arrays: list[Any], request: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        model, key, inputs = self.model, request["signature"], dict(zip(request["inputs"], arrays))
        for name, details in model.get_input_tensor_details(key).items():
            if tuple(details["shape"]) != inputs[name].shape:
                model.resize_input_tensor_by_name(key, name, inputs[name].shape)
        given = {name: model.create_input_buffer_by_name(key, name) for name in inputs}
        taken = [self.output(key, name, *like) for name, like in request["outputs"].items()]
        for name, buffer in given.items():
            buffer.write(inputs[name].ravel().view(np.int8))
        model.run_by_name(key, given, dict(zip(request["outputs"], taken)))
        return [
            buffer.read(math.prod(shape) * np.dtype(dtype).itemsize, np.int8).view(dtype).reshape(shape)
            for buffer, (shape, dtype) in zip(taken, request["outputs"].values())
        ], {}

    def output(self, key: str, name: str, shape: list[int], dtype: str) -> Any:
        """An output's buffer. The model finds a computed shape too late, so such a buffer is allocated here."""
        place, size = (key, name), math.prod(shape)
        if place not in self.late:  # later calls report the new shape, but keep the first call's buffer size
            buffer = self.model.create_output_buffer_by_name(key, name)
            self.largest[place] = math.prod(buffer.get_tensor_details()["shape"])
            if self.largest[place] == size:
                return buffer
            self.late[place] = type(buffer)
        # Before it runs, the model expects the output's previous size, or the size in the file.
        self.largest[place] = max(self.largest[place], size)
        return self.late[place].create_from_host_memory(np.zeros(self.largest[place], dtype).view(np.int8))


def start(package: str) -> str:
    importlib.import_module(f"{package}.interpreter")
    return str(importlib.import_module(package).__version__)


def load(package: str, request: dict[str, Any]) -> Any:
    path, mode = request["model"], request["mode"]
    return _Model(package, path, mode) if mode in ("xnnpack", "builtin") else _CompiledModel(path, mode)
