"""The passes in their order, from imported programs to a model."""

import dataclasses  # noqa: I001
import importlib
from collections.abc import Sequence
from functools import partial

from jax2tflite.emitter import targets
from jax2tflite.emitter.backends.tensorflow import workarounds
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Program, Rules
from jax2tflite.emitter.passes import FITTED, IMPORTED, LEGALIZED, OPTIMIZED, SELECTED, Pass, is_fast, run
from jax2tflite.emitter.passes.fuse import activations, attention, demand, integer_weights, layers, layout, masks
from jax2tflite.emitter.passes.fuse import norms, packed_weights, patterns, pools, products, resizing, sharing
from jax2tflite.emitter.passes.legalize import carriers, complex_pairs, empty_tensors, guards, integers, narrowing
from jax2tflite.emitter.passes.legalize import results, sizes
from jax2tflite.emitter.passes.loops import cleanup, induction, writes
from jax2tflite.emitter.passes.quantize.dynamic_quantization import import_dynamic_quantization
from jax2tflite.emitter.passes.quantize.fake_quantization import fake_quantization, without_zero_point
from jax2tflite.emitter.tflite import ModelFile, patches
from jax2tflite.schemas import Options, Unsupported

BACKENDS = {"direct": "jax2tflite.emitter.backends.direct", "tf": "jax2tflite.emitter.backends.tensorflow.converter"}


def _stores_integers(options: Options) -> bool:
    """Whether weights that are int8 times scales will take a byte each in the file."""
    target = targets.named(options.target)
    return options.uses_tflite_kernels and (options.uses_samples or (target.widens_weights and target.mixes_types))


def _may_round_differently(options: Options) -> bool:
    """Whether a kernel may round a layer's input in its own way, where the program rounds it too."""
    if options.quantize != "none":
        return options.uses_samples
    return is_fast(options) and _stores_integers(options) and options.rtol is None and options.atol is None


_LEGALIZE = [
    Pass("split complex numbers", IMPORTED, complex_pairs.split_complex),
    Pass("rewrite mask products as selects", IMPORTED, masks.mask_by_select),
    Pass("rewrite float64 idioms", IMPORTED, Rules(narrowing), when=lambda options: options.float64 == "narrow"),
    Pass("legalize types", IMPORTED, carriers.legalize_types, leaves=LEGALIZED),
    # Before any pass folds a scale into a layer.
    Pass("import fake quantization", LEGALIZED, Rules(fake_quantization), when=lambda x: x.is_calibrated),
    Pass("center 16-bit ranges", LEGALIZED, Rules(without_zero_point), when=lambda x: x.is_calibrated),
    Pass("import dynamic quantization", LEGALIZED, import_dynamic_quantization, when=_may_round_differently),
]

_AXES_BACK = Rules(layout.reshape_after_elementwise, attention.smaller_operand_last)
_CANONICAL_FORMS = Rules(patterns, *resizing.PATTERNS, norms.inverse_root_last, norms.scale_last)
_WITHOUT_TRANSPOSES = Rules(layout, patterns, resizing.merged_resizes, attention.scale_queries)
_ON_IMAGES = Rules(layout, pools, norms.groups_as_channels, norms.whole_axes_first, attention.rows_in_stored_order)
_ON_CACHES = Rules(attention.shared_heads_as_rows, attention.cache_in_its_own_rank)
_TIDY_LOOPS = [
    Pass("eliminate dead loop state", LEGALIZED, cleanup.eliminate_dead_state),
    Pass("canonicalize induction variables", LEGALIZED, induction.canonicalize_counters),
]
_CHOOSE_KERNELS = [
    Pass("deduplicate weights", LEGALIZED, sharing.deduplicate_weights, jointly=True),
    Pass("fold dequantized weights", LEGALIZED, Rules(integer_weights), when=lambda x: x.uses_tflite_kernels),
    Pass("unpack quantized weights", LEGALIZED, Rules(packed_weights), when=_stores_integers),
    # Integer products may become float ones, which the passes below should see.
    Pass("expand integer ops", LEGALIZED, integers.expand_integers),
    # Patterns are easier to see once reductions have their axes back.
    Pass("sink reshapes", LEGALIZED, _AXES_BACK),
    Pass("recognize activations", LEGALIZED, activations.recognize_activations, when=is_fast),
    Pass("canonicalize patterns", LEGALIZED, _CANONICAL_FORMS, when=is_fast),
    Pass("cancel transposes", LEGALIZED, _WITHOUT_TRANSPOSES, when=is_fast),
    Pass("select resize kernels", LEGALIZED, Rules(resizing.resize_by_kernel), when=is_fast),
    Pass("select dense kernels", LEGALIZED, products.select_dense),
    # With transposes out of the way, each layer has its bias, norm and activation right behind it.
    Pass("recognize pools and group norms", LEGALIZED, _ON_IMAGES),
    Pass("sink tables and merge concatenations", LEGALIZED, Rules(demand)),
    Pass("compute only demanded elements", LEGALIZED, demand.compute_only_demanded),
    # The analysis can only now tell which NaNs would reach an output.
    Pass("mask by arithmetic", LEGALIZED, masks.mask_by_arithmetic, when=lambda x: is_fast(x) and not x.is_calibrated),
    # Last, since no slice can be moved past the merged axis of tokens and heads.
    Pass("fold grouped-query heads", LEGALIZED, _ON_CACHES, leaves=SELECTED),
]


def _may_merge_layers(options: Options) -> bool:
    """Merged layers share a scale and a name. A name with `#` comes from the report of a model with merged layers.

    A chat model would merge them only in `decode`, whose layers would then not be the calibrated ones.
    """
    is_named = options.quantize_recipe or any("#" not in name for name in options.skipped_layers)
    return not (options.is_calibrated or options.quantize == "auto" or is_named or options.is_chat_model)


_LAST_OF_A_LAYER = Rules(layers.enlarge_last, layers.activation, norms.small_factors_first)
_FOLD_LAYERS = [
    Pass("fold biases and scales", SELECTED, Rules(layers.bias, layers.output_scale, layers.pool_first), when=is_fast),
    Pass("fold biases", SELECTED, Rules(layers.bias), when=lambda options: not is_fast(options)),
    Pass("fold activations", SELECTED, _LAST_OF_A_LAYER, when=is_fast),
    Pass("fold norms forward", SELECTED, norms.fold_norms_forward, when=is_fast),
    Pass("fuse sibling layers", SELECTED, layers.merge_siblings, when=_may_merge_layers),
]


def legalize(program: Program, options: Options) -> Program:
    """Legalizes types. Every op of the result can be converted."""
    program = dataclasses.replace(program, is_finite=not options.keeps_nan, is_strict=not is_fast(options))
    return run(_LEGALIZE, [program], options)[0]


def legalize_all(entries: Sequence[Entry], options: Options) -> list[Program]:
    """Raises one `Unsupported` with every obstacle of the import and of legalization."""
    programs, obstacles = [], [obstacle for entry in entries for obstacle in entry.obstacles]
    for entry in entries:
        try:
            programs.append(legalize(entry.program, options))
        except Unsupported as refusal:
            obstacles += refusal.obstacles
    if obstacles:
        raise Unsupported(obstacles)
    return programs


def optimize(
    programs: Sequence[Program], options: Options, quantizing: Sequence[Pass] = (), tuning: Sequence[Pass] = ()
) -> list[Program]:
    """The programs of one model. `quantizing` are its `Quantizer`'s passes, and `tuning` are its format's."""
    passes = [
        *_TIDY_LOOPS,
        *targets.named(options.target).looping,
        Pass("expand scatters", LEGALIZED, Rules(writes.expand_scatter)),
        *_TIDY_LOOPS,
        *_CHOOSE_KERNELS,
        Pass("find exclusive weights", SELECTED, partial(sharing.find_exclusive_weights, _FOLD_LAYERS), jointly=True),
        *_FOLD_LAYERS,
        Pass("hoist input projections", SELECTED, Rules(cleanup.hoist_input_projection), lambda x: not x.is_calibrated),
        *tuning,
        *targets.named(options.target).tuning,
        Pass("pad tensors that may be empty", SELECTED, Rules(empty_tensors, once=True)),
        Pass("fold transposes into products", SELECTED, Rules(attention.transposed_operand)),
        *quantizing,
    ]
    return guard(run(passes, programs, options), options)


def guard(programs: Sequence[Program], options: Options) -> list[Program]:
    return run([Pass("guard kernels", SELECTED, guards.add_guards, leaves=OPTIMIZED)], programs, options)


def fit(programs: Sequence[Program], options: Options) -> list[Program]:
    """Fits the programs to the target's kernels, so that each value is one builtin op."""
    passes = [
        Pass("broadcast in carrier types", OPTIMIZED, Rules(carriers.broadcast_in_a_carrier, once=True)),
        *workarounds.BEFORE_THE_TARGET,
        Pass("copy aliased results", OPTIMIZED, Rules(results, once=True)),
        *targets.named(options.target).fitting,
        *workarounds.AFTER_THE_TARGET,
        Pass("add size operands", OPTIMIZED, sizes.add_sizes, leaves=FITTED),
    ]
    return run(passes, programs, options)


def emit(entries: Sequence[Entry], programs: Sequence[Program], options: Options) -> ModelFile:
    backend = importlib.import_module(BACKENDS[options.backend])  # TensorFlow takes seconds to load
    model = ModelFile()
    for entry, program in zip(entries, programs):
        subgraph = backend.emit(program, dict.fromkeys(program.computed_sizes, 1) | dict(entry.example), model)
        patches.apply("signature", model, subgraph)
        model.add_signature(entry.name, subgraph, list(program.inputs), list(program.outputs))
    patches.apply("emitted", model)
    return model
