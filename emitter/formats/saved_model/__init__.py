"""A SavedModel in a zip: a signature for each entry, the weights as variables, and JAX's gradient as a custom one."""

import keyword
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from jax2tflite.emitter.backends.tensorflow.graph import GraphBuilder, spec
from jax2tflite.emitter.backends.tensorflow.ops import Tensor
from jax2tflite.emitter.formats.plain import PlainFormat, reproducible
from jax2tflite.emitter.formats.plain.runtime import InTensorFlow
from jax2tflite.emitter.formats.plain.weights import Weights
from jax2tflite.emitter.formats.saved_model import gradient
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Program
from jax2tflite.files import archives
from jax2tflite.schemas import InvalidOption, Report

_GIVEN_NAME = "_user_specified_name"
_NO_GRADIENT = "This model has no gradient. Serialize the JAX function with vjp_order=1, and convert it again."


class _Computation:
    """A program that can be built into the current graph."""

    def __init__(self, program: Program, weights: Weights) -> None:
        self.block, self.constants = weights.scheduled(program)

    def __call__(self, inputs: Sequence[Tensor], weights: dict[int, Tensor]) -> list[Tensor]:
        scope = dict(zip(self.block.parameters, inputs, strict=True))
        scope = GraphBuilder().run(self.block, scope | {x: weights[i] for x, i in self.constants.items()})
        return [scope[x] if x in scope else tf.constant(x.data) for x in self.block.results]


class SavedModel(PlainFormat):
    def save(self, programs: list[Program]) -> None:
        weights, computations = Weights(), []
        for entry, program in zip(self.entries, programs):
            _check_names(list(program.inputs))
            vjp = gradient.program_of(entry, self.options, self.limits) if entry.artifact.has_gradient else None
            backward = _Computation(vjp, weights) if vjp else None
            computations.append((entry, (_Computation(program, weights), backward)))

        module = tf.Module()
        module.weights = [tf.Variable(x, trainable=False, name=f"weight_{i}") for i, x in enumerate(weights.arrays)]
        signatures = {entry.name: _signature(entry, *pair, module.weights) for entry, pair in computations}
        settings = tf.saved_model.SaveOptions(experimental_custom_gradients=True)
        tf.saved_model.save(module, str(self.scratch), signatures, settings)
        _make_reproducible(self.scratch)
        archives.pack(self.scratch, self.output)

    def check(self, report: Report) -> None:
        runtime = InTensorFlow(self.parity)
        with runtime.session.graph.as_default():
            loaded = tf.compat.v1.saved_model.load(runtime.session, ["serve"], str(self.unzipped()))
        runtime.signatures = loaded.signature_def
        self.parity.check(report, [runtime])


def _check_names(names: Sequence[str]) -> None:
    """A signature's inputs are keyword arguments and graph nodes at once."""
    folded = [name.lower() for name in names]
    legal = [x for x in names if re.fullmatch(r"[A-Za-z]\w*", x, re.ASCII) and not keyword.iskeyword(x) and x != "self"]
    unfit = [name for name in names if name not in legal or folded.count(name.lower()) > 1]
    if unfit:
        raise InvalidOption(
            f"A SavedModel cannot have inputs named {', '.join(unfit)}. TensorFlow takes ASCII names that begin with a "
            "letter, differ in more than case, and are no Python keyword or `self`. Rename them, and export again."
        )


def _signature(entry: Entry, forward: _Computation, backward: _Computation | None, variables: Sequence[Any]) -> Any:
    count = len(entry.inputs)
    used = sorted({*forward.constants.values(), *(backward.constants.values() if backward else ())})

    @tf.custom_gradient
    def differentiable(*tensors: Tensor) -> tuple[list[Tensor], Callable[..., list[Tensor | None]]]:
        inputs, weights = tensors[:count], dict(zip(used, tensors[count:]))

        def pull_back(*cotangents: Tensor) -> list[Tensor | None]:
            wanted = [x for x, port in zip(inputs, entry.inputs) if gradient.is_differentiable(port)]
            given = [x for x, port in zip(cotangents, entry.outputs) if gradient.is_differentiable(port)]
            # For complex numbers, JAX's cotangent is the conjugate of TensorFlow's.
            pulled = backward([*inputs, *map(tf.math.conj, given)], weights) if backward else _refused(wanted)
            found = map(tf.math.conj, pulled)
            gradients = [next(found) if gradient.is_differentiable(port) else None for port in entry.inputs]
            return gradients + [None] * len(used)

        return forward(inputs, weights), pull_back

    def call(*inputs: Tensor) -> dict[str, Tensor]:
        results = differentiable(*inputs, *(variables[i].value() for i in used))
        return {port.name: x for port, x in zip(entry.outputs, results)}

    specs = [spec(x, port.name) for x, port in zip(forward.block.parameters, entry.inputs)]
    return tf.function(call, input_signature=specs, autograph=False).get_concrete_function()


def _refused(inputs: Sequence[Tensor]) -> list[Tensor]:
    """TensorFlow's own gradient of these ops would ignore `custom_vjp` and `stop_gradient`, and so be wrong."""
    with tf.control_dependencies([tf.raw_ops.Assert(condition=False, data=[_NO_GRADIENT])]):
        return [tf.identity(x) for x in inputs]


def _make_reproducible(folder: Path) -> None:
    """Removes what differs from one run to the next."""
    (folder / "fingerprint.pb").unlink(missing_ok=True)  # optional, and holds a random number
    path = folder / "saved_model.pb"
    model = saved_model_pb2.SavedModel.FromString(path.read_bytes())
    (graph,) = model.meta_graphs
    reproducible.renumber(graph)
    graph.graph_def.library.function.sort(key=lambda function: function.signature.name)
    for argument in (each for function in graph.graph_def.library.function for each in function.arg_attr.values()):
        if _GIVEN_NAME in argument.attr and argument.attr[_GIVEN_NAME].s.isdigit():  # a captured variable's counter
            del argument.attr[_GIVEN_NAME]
    _restore_case(graph.object_graph_def)
    path.write_bytes(model.SerializeToString(deterministic=True))


def _restore_case(objects: Any) -> None:
    """TensorFlow lowers the case of the names in a signature's specs, and tf2onnx names its inputs after those."""
    for function in objects.concrete_functions.values():
        _, keywords = function.canonicalized_input_signature.tuple_value.values
        for name, value in keywords.dict_value.fields.items():
            value.tensor_spec_value.name = name


FORMAT = SavedModel
