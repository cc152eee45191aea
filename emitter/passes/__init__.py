"""The passes, in order."""

from __future__ import annotations

from emitter.ir.graph import workspace
from emitter.ir.rewrite import Program, rewrite
from emitter.passes import layers, layout, loops, patterns, products, resizing
from emitter.passes.activations import recognize_activations
from emitter.passes.delegation import stay_in_xnnpack
from emitter.passes.demand import compute_only_demanded
from emitter.passes.carriers import to_carriers
from emitter.passes.complex_pairs import split_complex
from emitter.passes.guards import add_guards
from emitter.passes.integers import expand_integers
from emitter.passes.ranks import limit_ranks
from emitter.passes.sizes import add_sizes
from schemas.options import Options


def legalize_types(program: Program, options: Options) -> Program:
    """After this, all that remains converts."""
    return to_carriers(split_complex(program), options)


def optimize(program: Program, options: Options) -> Program:
    strict = options.numerics == "strict"
    program = loops.drop_unused_state(program)
    # Integer products may become float ones, which the passes below should see.
    program = expand_integers(program)
    if not strict:  # the fused kernels have their own ways with NaN and infinity
        program = recognize_activations(program)
        program = rewrite(program, layout.reshape_after_elementwise, resizing.depth_to_space, *patterns.RULES)
        program = rewrite(program, resizing.linear_resize, resizing.nearest_resize)
        program = rewrite(program, *layout.RULES, resizing.merged_resizes)
        program = rewrite(program, resizing.resize_by_kernel)
    program = products.choose_products(program)
    # With transposes out of the way, each layer has its bias, norm and activation right behind it.
    program = rewrite(program, *layout.RULES, patterns.average_pool, patterns.max_pool_of_non_negatives)
    program = compute_only_demanded(program)
    if strict:
        program = rewrite(program, layers.bias)
    else:
        program = rewrite(program, layers.bias, layers.output_scale, layers.activation)
        program = layers.fold_norms_forward(program)
    program = layers.merge_siblings(program)
    program = rewrite(program, loops.project_inputs_first, products.transposed_operand)
    return add_guards(program, strict)


def fit_kernels(program: Program, options: Options) -> Program:
    """Each value of the result is one builtin op."""
    with workspace(simplifying=False):
        if options.numerics == "fast":  # without XNNPACK, a product clamps infinity
            program = stay_in_xnnpack(program)
        return add_sizes(limit_ranks(program))
