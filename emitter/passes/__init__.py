"""The passes, in order."""

from __future__ import annotations

from collections.abc import Hashable, Sequence, Set
from functools import partial

from emitter.ir.graph import workspace
from emitter.ir.rewrite import Program, rewrite
from emitter.passes import layers, layout, loops, patterns, products, resizing, sharing
from emitter.passes.activations import recognize_activations
from emitter.passes.carriers import keep_edge_types_at_the_edge, to_carriers
from emitter.passes.complex_pairs import split_complex
from emitter.passes.delegation import stay_in_xnnpack
from emitter.passes.demand import compute_only_demanded
from emitter.passes.guards import add_guards
from emitter.passes.integers import expand_integers
from emitter.passes.ranks import limit_ranks
from emitter.passes.sizes import add_sizes
from emitter.passes.subpixel import transposed_conv_by_phases
from emitter.targets.rewrites import fit_device, flatten_products
from schemas.options import Options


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
    return [add_guards(program, options.numerics == "strict") for program in folded]


def _with_kernels_chosen(program: Program, options: Options) -> Program:
    program = loops.drop_unused_state(program)
    # Integer products may become float ones, which the passes below should see.
    program = expand_integers(program)
    # Patterns are easier to see once reductions have their axes back.
    program = rewrite(program, layout.reshape_after_elementwise, products.smaller_operand_last)
    if options.numerics == "fast":  # the fused kernels have their own ways with NaN and infinity
        program = recognize_activations(program)
        program = rewrite(program, *patterns.RULES, *resizing.RULES)
        program = rewrite(program, *layout.RULES, resizing.merged_resizes)
        program = rewrite(program, resizing.resize_by_kernel)
    program = products.choose_products(program)
    # With transposes out of the way, each layer has its bias, norm and activation right behind it.
    program = rewrite(program, *layout.RULES, *patterns.ON_IMAGES)
    return compute_only_demanded(program)


def _with_layers_folded(program: Program, options: Options, frozen: Set[Hashable]) -> Program:
    can_change = sharing.changeable(program, frozen)
    if options.numerics == "fast":
        program = rewrite(program, layers.bias, partial(layers.output_scale, can_change), layers.activation)
        program = layers.fold_norms_forward(program, can_change)
    else:
        program = rewrite(program, layers.bias)
    if not (options.is_calibrated or options.quantize_skip):  # merged layers share one scale, and one name
        program = layers.merge_siblings(program, can_change)
    if not options.is_for_device:
        program = rewrite(program, transposed_conv_by_phases)
    return rewrite(program, loops.project_inputs_first, products.transposed_operand)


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
        return add_sizes(limit_ranks(program))
