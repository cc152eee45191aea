"""LiteRT's GPU accelerator, ML Drift."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from jax2tflite.emitter.ir import Rules
from jax2tflite.emitter.passes import CHOSEN, OPTIMIZED, Pass
from jax2tflite.emitter.passes.devices import accelerator, copies, flattening, images, shaders, spellings
from jax2tflite.emitter.passes.legalize import ranks
from jax2tflite.emitter.runtimes import Accelerator, Runtime
from jax2tflite.emitter.targets import Target
from jax2tflite.emitter.targets.gpu import limits
from jax2tflite.emitter.tflite import ModelFile
from jax2tflite.emitter.tflite.dot_products import make_rows_odd
from jax2tflite.emitter.tflite.slices import size_slices_ahead
from jax2tflite.schemas import Limits, Report

_MISSING = Rules(
    *accelerator.MISSING,
    *(spellings.stored_range, spellings.first_extreme, spellings.top_by_counting, spellings.segments_by_masks),
    *(spellings.flipped_low_bits, spellings.forward_cumsum, spellings.integer_cumsum),
)


def _amend(model: ModelFile) -> None:
    make_rows_odd(model)
    size_slices_ahead(model)


def _runtimes(model: ModelFile, path: Path, given: Limits, _: Report, stack: ExitStack) -> list[Runtime]:
    gpu = Accelerator.of(model, path, given.run_seconds, with_cpu=any(limits.misfits(model)))
    stack.callback(gpu.worker.close)
    return [gpu]


TARGET = Target(
    "The GPU accelerator",
    tuning=[Pass("unroll loops and take both branches", CHOSEN, flattening.flatten)],
    fitting=[
        Pass("mend what the gpu gets wrong", OPTIMIZED, Rules(*accelerator.ONCE, once=True)),
        Pass("write out what the gpu lacks", OPTIMIZED, _MISSING),
        Pass("broadcast choices", OPTIMIZED, Rules(accelerator.whole_choices, once=True)),
        Pass("limit ranks", OPTIMIZED, partial(ranks.limit_all_ranks, most=images.AXES)),
        Pass("broadcast by products", OPTIMIZED, Rules(accelerator.broadcast_by_products, once=True)),
        Pass("make images", OPTIMIZED, Rules(images.as_image, once=True)),
        Pass("clear spare lanes", OPTIMIZED, copies.clear_spare_lanes),
        Pass("separate operands", OPTIMIZED, copies.separate_operands),
        Pass("end long shaders", OPTIMIZED, shaders.end_long_runs),
    ],
    kernels=limits.TYPES,
    misfits=limits.misfits,
    faults=limits.faults,
    way_out="Write that line another way, or pass cpu_fallback=true to run it on the CPU.",
    reads_any_rank=False,
    transposes_operands=False,
    widens_weights=False,
    amend=_amend,
    runtimes=_runtimes,
)
