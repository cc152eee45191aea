"""LiteRT's GPU accelerator, ML Drift."""

from functools import partial
from itertools import chain

from jax2tflite.emitter.ir import Rules
from jax2tflite.emitter.passes import OPTIMIZED, SELECTED, Pass
from jax2tflite.emitter.passes.legalize import decompositions, ranks
from jax2tflite.emitter.targets import Target
from jax2tflite.emitter.targets.gpu import check, copies, flattening, images, limits, rewrites, shaders
from jax2tflite.emitter.tflite.patches.dot_products import make_rows_odd
from jax2tflite.emitter.tflite.patches.slices import size_slices_ahead

_MISSING = Rules(*rewrites.MISSING, *decompositions.FOR_DEVICES, decompositions.first_extreme)


TARGET = Target(
    "The GPU accelerator",
    tuning=[Pass("unroll loops and if-convert branches", SELECTED, flattening.flatten)],
    fitting=[
        Pass("work around faulty gpu kernels", OPTIMIZED, Rules(*rewrites.ONCE, once=True)),
        Pass("decompose ops that the gpu lacks", OPTIMIZED, _MISSING),
        Pass("broadcast the operands of selects", OPTIMIZED, Rules(rewrites.whole_choices, once=True)),
        Pass("limit ranks", OPTIMIZED, partial(ranks.limit_all_ranks, most=images.AXES)),
        Pass("rewrite broadcasts as products", OPTIMIZED, Rules(rewrites.broadcast_by_products, once=True)),
        Pass("lift tensors to four axes", OPTIMIZED, Rules(images.as_image, once=True)),
        Pass("zero padding lanes", OPTIMIZED, copies.clear_padding_lanes),
        Pass("copy operands that the gpu misreads", OPTIMIZED, copies.separate_operands),
        Pass("split long shaders", OPTIMIZED, shaders.split_long_shaders),
    ],
    kernels=limits.TYPES,
    misfits=limits.misfits,
    faults=lambda model: chain(limits.faults(model), limits.int4_faults(model)),
    remedy="Write that line another way, or pass cpu_fallback=true to run it on the CPU.",
    reads_any_rank=False,
    transposes_operands=False,
    widens_weights=False,
    scales_each_row=True,
    has_old_runtime=False,
    patches=[make_rows_odd, size_slices_ahead],
    runtimes=check.runtimes,
    after_verdict=check.measure_float16,
    obstacles_field="gpu_obstacles",
)
