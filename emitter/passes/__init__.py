"""The passes, in order."""

from __future__ import annotations

from collections.abc import Hashable, Sequence, Set
from functools import partial

from jax2tflite.emitter.ir.graph import workspace
from jax2tflite.emitter.ir.rewrite import Program, rewrite
from jax2tflite.emitter.passes import (
    attention,
    layers,
    layout,
    loops,
    norms,
    patterns,
    products,
    resizing,
    scans,
    sharing,
)
from jax2tflite.emitter.passes.activations import recognize_activations
from jax2tflite.emitter.passes.carriers import keep_edge_types_at_the_edge, to_carriers
from jax2tflite.emitter.passes.complex_pairs import split_complex
from jax2tflite.emitter.passes.delegation import reduce_without_reshape, stay_in_xnnpack, tile_broadcasts
from jax2tflite.emitter.passes.demand import compute_only_demanded, rows_of_a_computed_table
from jax2tflite.emitter.passes.guards import add_guards
from jax2tflite.emitter.passes.integers import expand_integers
from jax2tflite.emitter.passes.ranks import limit_ranks
from jax2tflite.emitter.passes.sizes import add_sizes
from jax2tflite.emitter.passes.subpixel import transposed_conv_by_phases
from jax2tflite.emitter.passes.tuning import tune_kernels
from jax2tflite.emitter.targets.rewrites import fit_device, flatten_products
from jax2tflite.schemas.options import Options


def legalize_types(program: Program, options: Options) -> Program:
    """After this, all that remains converts."""
    return to_carriers(split_complex(program), options)


def optimize(programs: Sequence[Program], options: Options) -> list[Program]:
    """The programs of one model. If they change a shared weight in different ways, it is left alone in all."""
    programs = sharing.merge_equal_weights(programs)
    prepared = [_with_kernels_chosen(program, options) for program in programs]
    folded = [_with_layers_folded(program, options, set()) for program in prepared]
    if len(programs) > 1 and (frozen := sharing.stored_twice(folded)):
        folded = [_with_layers_folded(program, options, frozen) for program in prepared]
    return [add_guards(_tuned(program, options), options.numerics == "strict") for program in folded]


def _with_kernels_chosen(program: Program, options: Options) -> Program:
    program = scans.drop_idle_guards(loops.drop_unused_state(program))
    # Integer products may become float ones, which the passes below should see.
    program = expand_integers(program)
    # Patterns are easier to see once reductions have their axes back.
    program = rewrite(program, layout.reshape_after_elementwise, attention.smaller_operand_last)
    if options.numerics == "fast":  # the fused kernels have their own ways with NaN and infinity
        program = recognize_activations(program)
        program = rewrite(program, *patterns.RULES, *resizing.RULES, norms.inverse_root_last, norms.scale_last)
        program = rewrite(program, *layout.RULES, resizing.merged_resizes, attention.scale_queries)
        program = rewrite(program, resizing.resize_by_kernel)
    program = products.choose_products(program)
    # With transposes out of the way, each layer has its bias, norm and activation right behind it.
    on_groups = (norms.groups_as_channels, norms.whole_axes_first)
    program = rewrite(program, *layout.RULES, *patterns.ON_IMAGES, *on_groups, attention.rows_in_stored_order)
    program = compute_only_demanded(rewrite(program, rows_of_a_computed_table, layout.one_concatenation))
    # This mixes tokens with heads, after which no slice would pass.
    return rewrite(program, attention.shared_heads_as_rows)


def _with_layers_folded(program: Program, options: Options, frozen: Set[Hashable]) -> Program:
    can_change = sharing.changeable(program, frozen)
    if options.numerics == "fast":
        program = rewrite(program, layers.bias, partial(layers.output_scale, can_change), layers.pool_first)
        program = rewrite(program, layers.enlarge_last, layers.activation, norms.small_factors_first)
        program = norms.fold_norms_forward(program, can_change)
    else:
        program = rewrite(program, layers.bias)
    if not (options.is_calibrated or options.quantize_skip):  # merged layers share one scale, and one name
        program = layers.merge_siblings(program, can_change)
    if not options.is_for_device:
        program = rewrite(program, transposed_conv_by_phases)
    return rewrite(program, loops.project_inputs_first)


def _tuned(program: Program, options: Options) -> Program:
    if options.is_float_for_cpu:
        if options.numerics == "fast":  # without XNNPACK, these kernels clamp infinity
            program = tune_kernels(rewrite(program, attention.single_row_in_place))
        program = scans.stack_in_blocks(rewrite(program, scans.gates_together))
    return rewrite(program, attention.transposed_operand)


def fit_kernels(program: Program, options: Options) -> Program:
    """Each value of the result is one builtin op."""
    with workspace(simplifying=False):
        program = loops.separate_results(keep_edge_types_at_the_edge(program, options))
        if options.is_for_device:
            program = fit_device(program, options.target)
        elif options.numerics == "fast":  # without XNNPACK, a product clamps infinity
            program = stay_in_xnnpack(program)
        needs_layers = options.is_for_device or options.quantize in ("int8", "int4_weights")
        if options.quantize == "int16x8" or (options.backend == "tf" and needs_layers):
            program = flatten_products(program)
        program = limit_ranks(program)
        if options.is_float_for_cpu:
            program = tile_broadcasts(rewrite(program, reduce_without_reshape))
        return add_sizes(program)
