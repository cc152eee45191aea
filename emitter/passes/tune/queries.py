"""The products of a decoding step, in which a few queries meet a whole cache."""

from jax2tflite.emitter.ir import Value, b, dims, rule
from jax2tflite.emitter.ir.ops import Matmul, Transpose, UpdateSlice

_FEW_ROWS = 4


@rule
def keys_on_the_left(node: Matmul) -> Value | None:
    """XNNPACK packs the right operand on each call, and reads the left one where it lies."""
    match node:
        case Matmul(queries, Transpose(UpdateSlice() as keys) as y) if y is b.swap_last(keys):
            is_few = dims.at_most(queries.shape[-2], _FEW_ROWS) and dims.roughly(keys.shape[-2]) > 4 * _FEW_ROWS
            return b.swap_last(Matmul(keys, b.swap_last(queries))) if is_few else None
