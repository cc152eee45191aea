"""A CPU, with XNNPACK or without, under tflite-runtime 2.14 or any later release."""

from jax2tflite.emitter.ir import Rules  # noqa: I001
from jax2tflite.emitter.passes import LEGALIZED, OPTIMIZED, SELECTED, Pass, is_fast
from jax2tflite.emitter.passes.fuse import attention
from jax2tflite.emitter.passes.legalize import angles, ranks
from jax2tflite.emitter.passes.loops import accumulation, blocks, cells, cleanup, journals, overlays, recurrences
from jax2tflite.emitter.passes.loops import stacks, working_sets, writes
from jax2tflite.emitter.passes.quantize import whole_integer
from jax2tflite.emitter.passes.tune import (
    computed_filters,
    delegation,
    heads,
    projections,
    scores,
    subpixel,
    substitutions,
)
from jax2tflite.emitter.targets import Target
from jax2tflite.emitter.tflite.patches.dot_products import make_rows_odd
from jax2tflite.emitter.tflite.patches.int16 import flatten_wide_rows, widen_by_cast
from jax2tflite.schemas import Options


def _is_float(options: Options) -> bool:
    """Whether the model is an unquantized .tflite, which the passes that are tuned for XNNPACK assume."""
    return options.quantize == "none" and options.uses_tflite_kernels


def _is_fast_float(options: Options) -> bool:
    return _is_float(options) and is_fast(options)


def _has_float_data(options: Options) -> bool:
    """Whether XNNPACK computes activations in float32, whatever the weights are.

    Only then are loops rewritten: calibration measures a loop as it was written, and TensorFlow updates state in place.
    """
    return not options.is_calibrated and options.uses_tflite_kernels


def _has_fast_floats(options: Options) -> bool:
    return _has_float_data(options) and is_fast(options)


def _has_fast_floats_or_int8(options: Options) -> bool:
    return _has_fast_floats(options) or (whole_integer.is_for_xnnpack(options) and is_fast(options))


FOR_INT16 = (widen_by_cast, flatten_wide_rows)
"""Without them, a model would need a later runtime than its op versions say."""
_BATCH_NORMS = Rules(substitutions.centred_batch_norm, substitutions.batch_norm_in_one_pass)
_DELEGATED = Rules(delegation.broadcast_by_ones, delegation.pad_by_concatenation, delegation.slice_by_gather, once=True)

TARGET = Target(
    "The CPU",
    looping=[
        Pass("recognize accumulation", LEGALIZED, Rules(accumulation), when=_has_fast_floats),
        Pass("predicate writes", LEGALIZED, Rules(writes.conditional_write), when=_has_float_data),
        Pass("eliminate dead loop state", LEGALIZED, cleanup.eliminate_dead_state, when=_has_float_data),
        Pass("store windows as cells", LEGALIZED, cells.store_as_cells, when=_has_float_data),
        Pass("carry windows", LEGALIZED, journals.carry_windows, when=_has_float_data),
        Pass("sink writes out of loops", LEGALIZED, writes.sink_writes, when=_has_float_data),
        Pass("vectorize stacked outputs", LEGALIZED, stacks.vectorize_stacks, when=_has_float_data),
        Pass("run recurrences as parallel scans", LEGALIZED, recurrences.scan_in_parallel, when=_has_fast_floats),
        Pass("carry working sets", LEGALIZED, working_sets.carry_working_sets, when=_has_float_data),
        Pass("carry journals", LEGALIZED, journals.carry_journals, when=_has_float_data),
        Pass("carry overlays", LEGALIZED, overlays.carry_overlays, when=_has_fast_floats),
    ],
    tuning=[
        Pass("use sub-pixel convolutions", SELECTED, Rules(subpixel)),
        Pass("convolve computed filters as products", SELECTED, Rules(computed_filters), when=_has_float_data),
        Pass("reassociate attention projections", SELECTED, Rules(projections), when=_is_fast_float),
        Pass("split attention by head", SELECTED, Rules(heads), when=_has_float_data),
        Pass("read caches in place", SELECTED, Rules(attention.single_row_in_place), when=_is_fast_float),
        Pass("commute query-key products", SELECTED, Rules(attention.keys_on_the_left), when=_has_float_data),
        Pass("sink reshapes of attention scores", SELECTED, Rules(scores), when=_has_float_data),
        Pass("fuse batch norms", SELECTED, _BATCH_NORMS, when=_is_fast_float),
        Pass("flatten patch embeddings", SELECTED, Rules(substitutions.patches_as_rows), when=_has_fast_floats),
        Pass(
            "split large depthwise filters",
            SELECTED,
            Rules(substitutions.depthwise_in_pieces),
            when=_has_fast_floats_or_int8,
        ),
        Pass("upsample by gathers", SELECTED, Rules(substitutions.nearest_by_gathers), when=_has_fast_floats),
        Pass("merge gate additions", SELECTED, Rules(cleanup.merge_gate_additions), when=_has_float_data),
        Pass("stack results in blocks", SELECTED, blocks.stack_in_blocks, when=_has_float_data),
    ],
    fitting=[
        Pass("reduce angles", OPTIMIZED, angles.reduce_angles, when=lambda x: _has_float_data(x) and x.keeps_nan),
        Pass("prefer ops that xnnpack delegates", OPTIMIZED, _DELEGATED, when=is_fast),
        Pass("limit ranks", OPTIMIZED, ranks.limit_ranks),
        Pass("drop reduced axes", OPTIMIZED, Rules(delegation.reduce_without_reshape), when=_has_float_data),
        Pass("tile broadcasts", OPTIMIZED, delegation.tile_broadcasts, when=_has_float_data),
    ],
    patches=[make_rows_odd, *FOR_INT16],
)
