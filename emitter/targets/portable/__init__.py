"""A CPU, with XNNPACK or without, under tflite-runtime 2.14 or any later release."""

from jax2tflite.emitter.ir import Rules
from jax2tflite.emitter.passes import CARRIED, CHOSEN, OPTIMIZED, Pass, is_fast
from jax2tflite.emitter.passes.fuse import attention
from jax2tflite.emitter.passes.legalize import angles, ranks
from jax2tflite.emitter.passes.loops import journals, recurrences, stacks, trimming, working_sets, writes
from jax2tflite.emitter.passes.tune import delegation, heads, projections, queries, scores, subpixel, swaps
from jax2tflite.emitter.targets import Target
from jax2tflite.emitter.tflite.patches.dot_products import make_rows_odd
from jax2tflite.schemas import Options


def _is_float(options: Options) -> bool:
    """Whether it is a .tflite that XNNPACK runs in float32, which is what the finest tuning assumes."""
    return options.quantize == "none" and not options.is_plain_tensorflow


def _is_fast_float(options: Options) -> bool:
    return _is_float(options) and is_fast(options)


def _has_float_loops(options: Options) -> bool:
    """Calibration measures a loop as it was written, and TensorFlow updates its state in place."""
    return not options.is_calibrated and not options.is_plain_tensorflow


def _has_float_data(options: Options) -> bool:
    """Whether XNNPACK multiplies computed tensors in float32, whatever the weights are."""
    return not options.is_calibrated and not options.is_plain_tensorflow


def _has_fast_loops(options: Options) -> bool:
    return _has_float_loops(options) and is_fast(options)


_BATCH_NORMS = Rules(swaps.centred_batch_norm, swaps.batch_norm_in_one_pass)
_DELEGATED = Rules(
    delegation.broadcast_by_ones, delegation.pad_by_concatenation, delegation.padding_off_by_gather, once=True
)

TARGET = Target(
    "The CPU",
    looping=[
        Pass("write under conditions", CARRIED, Rules(writes.conditional_write), when=_has_float_loops),
        Pass("drop unused results", CARRIED, trimming.drop_unused_state, when=_has_float_loops),
        Pass("carry windows", CARRIED, journals.carry_windows, when=_has_float_loops),
        Pass("defer writes", CARRIED, writes.defer_writes, when=_has_float_loops),
        Pass("stack at once", CARRIED, stacks.stack_at_once, when=_has_float_loops),
        Pass("solve recurrences", CARRIED, recurrences.solve_recurrences, when=_has_fast_loops),
        Pass("carry working sets", CARRIED, working_sets.carry_working_sets, when=_has_float_loops),
        Pass("carry journals", CARRIED, journals.carry_journals, when=_has_float_loops),
    ],
    tuning=[
        Pass("transposed convolutions by phases", CHOSEN, Rules(subpixel)),
        Pass("project queries", CHOSEN, Rules(projections), when=_is_fast_float),
        Pass("attend head by head", CHOSEN, Rules(heads), when=_has_float_data),
        Pass("read caches in place", CHOSEN, Rules(attention.single_row_in_place), when=_is_fast_float),
        Pass("put keys on the left", CHOSEN, Rules(queries), when=_has_float_data),
        Pass("keep scores in shape", CHOSEN, Rules(scores), when=_has_float_data),
        Pass("batch norms in one pass", CHOSEN, _BATCH_NORMS, when=_is_fast_float),
        Pass("patches as rows", CHOSEN, Rules(swaps.patches_as_rows), when=_is_fast_float),
        Pass("depthwise filters in pieces", CHOSEN, Rules(swaps.depthwise_in_pieces), when=_is_fast_float),
        Pass("enlarge by gathers", CHOSEN, Rules(swaps.nearest_by_gathers), when=_is_fast_float),
        Pass("add gates together", CHOSEN, Rules(trimming.gates_together), when=_is_float),
        Pass("stack results in blocks", CHOSEN, stacks.stack_in_blocks, when=_has_float_loops),
    ],
    fitting=[
        Pass("reduce angles", OPTIMIZED, angles.reduce_angles, when=lambda x: _has_float_data(x) and x.keeps_nan),
        Pass("stay in xnnpack", OPTIMIZED, _DELEGATED, when=is_fast),
        Pass("limit ranks", OPTIMIZED, ranks.limit_ranks),
        Pass("drop reduced axes", OPTIMIZED, Rules(delegation.reduce_without_reshape), when=_is_float),
        Pass("tile broadcasts", OPTIMIZED, delegation.tile_broadcasts, when=_is_float),
    ],
    amend=make_rows_odd,
)
