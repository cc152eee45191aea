"""The edits of a model that a back end has written, for runtime faults that the graph cannot avoid.

They work on the file, since the TFLite converter and the quantizer change the ops after the passes have run.
"""

from collections.abc import Callable, Container, Iterator
from typing import Literal

from jax2tflite.emitter.tflite import ModelFile, Operator, shape_of
from jax2tflite.emitter.tflite.patches.aliases import protect_aliases
from jax2tflite.emitter.tflite.patches.dot_products import make_rows_odd
from jax2tflite.emitter.tflite.patches.int16 import flatten_wide_rows, widen_by_cast
from jax2tflite.emitter.tflite.patches.operand_order import deepest_operand_last
from jax2tflite.emitter.tflite.patches.outputs import fit_to_buffers
from jax2tflite.emitter.tflite.patches.products import restore_products
from jax2tflite.emitter.tflite.patches.slices import size_slices_ahead
from jax2tflite.emitter.tflite.patches.unsigned_bytes import dequantize_bytes

Patch = Callable[..., None]
Moment = Literal["signature", "emitted", "finished"]

PATCHES: dict[Patch, Moment] = {
    # For every model: after each signature, given its main subgraph, and then before quantization.
    fit_to_buffers: "signature",
    protect_aliases: "emitted",
    restore_products: "emitted",
    # After quantization, for the targets that list them.
    make_rows_odd: "finished",
    size_slices_ahead: "finished",
    dequantize_bytes: "finished",
    widen_by_cast: "finished",
    flatten_wide_rows: "finished",
    deepest_operand_last: "finished",
}


def apply(moment: Moment, model: ModelFile, *arguments: int, only: Container[Patch] = PATCHES) -> None:
    """Applies the patches of that moment in order, and verifies the model after each."""
    for patch in (each for each in PATCHES if PATCHES[each] == moment and each in only):
        patch(model, *arguments)
        if fault := next(_faults(model), None):
            raise AssertionError(f"After the patch {patch.__name__}, the model is invalid: {fault}.")


def _faults(model: ModelFile) -> Iterator[str]:
    """A tensor that has elements must get its value exactly once, before it is read."""
    for subgraph, graph in enumerate(model.subgraphs):
        ready = {i for i, x in enumerate(graph.tensors) if x.buffer or not all(shape_of(x))} | {-1, *graph.inputs}
        written: set[int] = set()
        for op in (Operator(model, subgraph, raw) for raw in graph.operators):
            if any(i not in ready and i not in written for i in op.raw.inputs):
                yield f"{op.name} reads a tensor that has no value yet"
            if written.intersection(op.raw.outputs):
                yield f"{op.name} writes a tensor a second time"
            written.update(op.raw.outputs)
        if set(graph.outputs) - ready - written:
            yield f"nothing writes an output of subgraph {subgraph}"
