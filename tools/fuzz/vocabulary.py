"""What programs are made of: expressions with holes, in families.

| Hole | Is filled with |
| --- | --- |
| x | The value that the step is about |
| y, z | Values of its type that broadcast with it |
| f, i, m | A float, an int32 and a mask that broadcast with it |
| j, p | An int32 scalar and a boolean scalar |
| a, n, order | One of its axes, that axis's size, and a permutation of its axes |
| the others | One of their `CHOICES` |

A hole that occurs twice is filled alike. An expression that JAX rejects for the operands at hand is dropped.
"""

from typing import NamedTuple


class Family(NamedTuple):
    kinds: str
    """Of `x`, as NumPy names them."""
    ranks: range
    expressions: list[str]


def _family(kinds: str, least_rank: int, text: str, most_rank: int = 6) -> Family:
    expressions = [each.strip() for line in text.strip().splitlines() for each in line.split(";")]
    return Family(kinds, range(least_rank, most_rank + 1), expressions)


CHOICES = {
    "c": ["0.0", "1.0", "-1.0", "0.5", "2.0", "3.0", "6.0", "-0.25", "0.1", "1e-3", "255.0"],
    "d": ["0.0", "1.0", "-2.0", "6.0", "0.5"],
    "k": ["1", "2", "3"],
    "l": ["1", "2"],
    "s": ["0", "1", "2"],
    "q": ["0", "1", "-1", "2", "3", "-3", "7", "31", "32", "100"],
    "eps": ["1e-5", "1e-6", "1e-12", "0.0"],
    "low": ["-jnp.inf", "-1e9", "-1e30", "jnp.finfo('float32').min"],
    "flag": ["True", "False"],
    "keep": ["True", "False"],
    "width": ["1", "3", "4", "8"],
    "compare": ["<", "<=", ">", ">=", "==", "!="],
    "arithmetic": ["+", "-", "*", "/"],
    "extreme": ["max", "min"],
    "padding": ["'SAME'", "'VALID'"],
    "mode": ["'clip'", "'fill'"],
    "update": ["set", "add", "max", "min", "multiply"],
    "integer": ["'int32'", "'int32'", "'int8'", "'uint8'", "'int16'", "'uint32'"],
    "activation": [f"nn.{name}" for name in ("relu", "relu", "relu6", "gelu", "silu", "sigmoid", "tanh", "hard_swish")],
    "layout": ["dimension_numbers=('NHWC', 'HWIO', 'NHWC')"],
}

FAMILIES = {
    "arithmetic": _family("f", 0, """
        {x} {arithmetic} {y}; {x} {arithmetic} {y}; {x} {arithmetic} {c}; {c} {arithmetic} {x}; {x} * {y} + {z}
        -{x}; abs({x}); {x} * {x}; {x} ** {k}; {x} ** -{l}; 1 / {x}; {x} * {c} + {d}; ({x} - {y}) ** 2
        jnp.{extreme}imum({x}, {y}); jnp.{extreme}imum({x}, {c}); jnp.clip({x}, {c}, {d}); lax.clamp({y}, {x}, {z})
        jnp.sign({x}); jnp.floor({x}); jnp.ceil({x}); jnp.round({x}); lax.round({x}); jnp.trunc({x})
        {x} % {y}; jnp.fmod({x}, {c}); {x} // {c}; jnp.copysign({x}, {y}); lax.stop_gradient({x})
        {x}.astype('float16').astype('float32'); lax.reduce_precision({x}, 8, 7)
    """),
    "functions": _family("f", 0, """
        jnp.exp({x}); jnp.exp(-abs({x})); jnp.log({x}); jnp.log(abs({x}) + {eps}); jnp.log1p({x}); jnp.expm1({x})
        jnp.sqrt({x}); jnp.sqrt(abs({x})); lax.rsqrt({x}); lax.rsqrt({x} * {x} + {eps}); jnp.cbrt({x}); jnp.exp2({x})
        jnp.sin(jnp.clip({x}, -1e4, 1e4)); jnp.cos(jnp.clip({x}, -1e4, 1e4)); jnp.tanh({x}); jnp.arctan({x})
        jnp.arctan2({x}, {y}); jnp.hypot({x}, {y}); jnp.logaddexp({x}, {y}); abs({x}) ** {y}; {x} ** {c}
        lax.erf({x}); lax.erfc({x}); jnp.arcsinh({x}); jnp.arcsin({x}); jnp.cosh({x}); jax.scipy.special.xlogy({x}, {y})
    """),
    "activations": _family("f", 0, """
        {activation}({x}); {activation}({x}); {activation}({x} {arithmetic} {y}); nn.gelu({x}, approximate=False)
        nn.elu({x}); nn.selu({x}); nn.celu({x}, 0.5); nn.leaky_relu({x}, {c}); nn.softplus({x}); nn.log_sigmoid({x})
        nn.hard_sigmoid({x}); nn.hard_tanh({x}); nn.mish({x}); nn.soft_sign({x}); 1 / (1 + jnp.exp(-{x}))
        {x} * nn.sigmoid({y}); jnp.where({x} {compare} {d}, {x}, {c} * {x}); {x} * ({x} > 0)
    """),
    "masks": _family("f", 0, """
        jnp.where({m}, {x}, {y}); jnp.where({m}, {x}, {c}); jnp.where({m}, 0.0, {x}); {x} * {m}
        jnp.where({x} {compare} {y}, {x}, {z}); jnp.where({y} != 0, {x} / {y}, {d})
        jnp.where({x} > 0, jnp.log({x}), 0)
        jnp.nan_to_num({x}, nan={c}, posinf=9.0, neginf=-9.0); jnp.where(jnp.isfinite({x}), {x}, {d}); jnp.isnan({x})
        {x} {compare} {y}; {x} {compare} {c}; ~({x} {compare} {y}); jnp.fmax({x}, {y}); {x}.astype({integer})
    """),
    "integers": _family("iu", 0, """
        {x} + {y}; {x} - {y}; {x} * {y}; {x} + {q}; {x} * {q}; {x} // {y}; {x} % {y}; {x} // {q}; {x} % {q}; -{x}
        lax.div({x}, {y}); lax.rem({x}, {y}); abs({x}); jnp.sign({x}); {x} ** {k}; jnp.{extreme}imum({x}, {y})
        {x} & {y}; {x} | {y}; {x} ^ {y}; ~{x}; {x} & {q}; {x} << {y}; {x} >> {y}; {x} << {q}; {x} >> {q}
        lax.shift_right_logical({x}, {y}); lax.population_count({x}); lax.clz({x}); jnp.clip({x}, {q}, 5)
        {x} {compare} {y}; {x} {compare} {q}; jnp.where({m}, {x}, {y}); {x}.astype({integer}); {x}.astype('float32')
        {x} * {f}; nn.one_hot({x}, {width}); nn.one_hot({x}, 5) @ w({s}, 5, {width}); jnp.asarray(w({s}, 5, 3))[{x}]
        jnp.take(w({s}, 4), {x}, mode={mode})
    """),
    "booleans": _family("b", 0, """
        ~{x}; {x} & {y}; {x} | {y}; {x} ^ {y}; {x} == {y}; jnp.where({x}, {y}, {z}); jnp.where({x}, {f}, {c})
        {x}.astype('float32'); {x}.astype({integer}); {x} * {f}; jnp.where({x}, {i}, {q}); {x}.any(); {x}.all()
    """),
    "reductions": _family("fiub", 1, """
        {x}.sum({a}, keepdims={keep}); {x}.{extreme}({a}, keepdims={keep}); {x}.sum(); {x}.{extreme}(); {x}.prod({a})
        {x}.arg{extreme}({a}); {x}.any({a}, keepdims={keep}); {x}.all({a}); {x}.sum({a}, where={m}); {x}.cumsum({a})
        lax.cumsum({x}, {a}, reverse=True); lax.cum{extreme}({x}, {a}, reverse={flag}); jnp.cumprod({x}, {a})
        {x}.{extreme}({a}, where={m}, initial={q}); jnp.sort({x}, {a}); jnp.argsort({x}, {a}, descending={flag})
        lax.top_k({x}, {l})[0]; lax.top_k({x}, {l})[1]; {x} == {x}.max({a}, keepdims=True)
    """),
    "norms": _family("f", 1, """
        {x}.mean({a}, keepdims={keep}); {x}.var({a}, keepdims={keep}); {x}.std({a}); {x}.mean({a}, where={m})
        {x} - {x}.mean({a}, keepdims=True); {x} / {x}.sum({a}, keepdims=True); jnp.linalg.norm({x}, axis={a})
        {x} / jnp.linalg.norm({x}, axis={a}, keepdims=True); nn.standardize({x}, {a}); jnp.nanmean({x}, {a})
        {x} / jnp.maximum(jnp.linalg.norm({x}, axis=-1, keepdims=True), {eps})
        {x} * lax.rsqrt(({x} * {x}).mean(-1, keepdims=True) + {eps}) * w({s}, {x}.shape[-1])
        ({x} - {x}.mean(-1, keepdims=True)) / jnp.sqrt({x}.var(-1, keepdims=True) + {eps}) * w({s}, {x}.shape[-1]) + {d}
        ({x} - w(4, {x}.shape[-1])) * lax.rsqrt(w(5, {x}.shape[-1]) ** 2 + 0.1) * w({s}, {x}.shape[-1])
        nn.softmax({x}, {a}); nn.log_softmax({x}, {a}); nn.logsumexp({x}, {a}); nn.softmax({x}, where={m})
        nn.softmax(jnp.where({m}, {x}, {low})); nn.softmax({x} + jnp.where({m}, 0, {low}), {a})
        jnp.exp({x}) / jnp.exp({x}).sum({a}, keepdims=True); jnp.where({m}, {x}, {low}).max({a})
    """),
    "layers": _family("f", 1, """
        {x} @ w({s}, {x}.shape[-1], {width}); {x} @ w({s}, {x}.shape[-1], {width}) + w(4, {width})
        {activation}({x} @ w({s}, {x}.shape[-1], {x}.shape[-1]) + w(5, {x}.shape[-1])); {x} @ w({s}, {x}.shape[-1])
        {x} {arithmetic} w({s}, {x}.shape[-1]); {x} {arithmetic} w({s}, *{x}.shape); {x} * (w({s}, {x}.shape[-1]) > 0)
        jnp.tensordot({x}, w({s}, {n}, {width}), ({a}, 0)); jnp.einsum('...i,...i', {x}, {y})
        {x}[..., None] * {y}[..., None, :]; abs(jnp.fft.rfft({x}, {width})); jnp.fft.irfft(jnp.fft.rfft({x}, 8) * {c})
    """),
    "products": _family("fi", 2, """
        {x} @ {y}.mT; {x}.mT @ {y}; {x} @ {x}.mT * {c}; w({s}, {width}, {x}.shape[-2]) @ {x}
        jnp.tril({x}); jnp.triu({x}, {q}); jnp.trace({x}, 0, -2, -1); jnp.diagonal({x})
        nn.softmax({x} @ {y}.mT * {c}) @ {y}; nn.softmax(jnp.where({m}[..., :1].mT, {x} @ {y}.mT, {low})) @ {y}
        nn.softmax(jnp.where(jnp.tri({x}.shape[-2], k=-{l} + 1, dtype=bool), {x} @ {x}.mT, {low})) @ {x}
    """),
    "images": _family("f", 4, most_rank=4, text="""
        lax.conv_general_dilated({x}, w({s}, {k}, {k}, {x}.shape[3], {width}), ({l}, {l}), {padding}, {layout})
        lax.conv_general_dilated({x}, w({s}, {k}, 2, {x}.shape[3], 4), (1, {l}), [(1, 0), ({l}, 1)], {layout}) + w(4, 4)
        lax.conv_general_dilated({x}, w({s}, 2, {k}, {x}.shape[3], 3), (1, 1), 'SAME', None, ({l}, 2), {layout})
        lax.conv_general_dilated({x}, w({s}, {k}, 3, 1, {l} * {x}.shape[3]), (1, 1), 'SAME', {layout}, {groups})
        lax.conv({x}, w({s}, {width}, {x}.shape[1], {k}, {l}), (1, 1), {padding})
        lax.conv_transpose({x}, w({s}, {k}, {k}, {x}.shape[3], {width}), ({l}, 2), {padding})
        lax.reduce_window({x}, -jnp.inf, lax.max, (1, {k}, 2, 1), (1, {l}, {l}, 1), {padding})
        lax.reduce_window({x}, jnp.inf, lax.min, (1, 1, {k}, 2), (1, 1, 1, {l}), {padding})
        lax.reduce_window({x}, 0.0, lax.add, (1, 2, {k}, 1), (1, {l}, {l}, 1), {padding}) / {k}
        jax.image.resize({x}, ({x}.shape[0], 2 * {x}.shape[1], {k} * {x}.shape[2], {x}.shape[3]), 'linear')
        {x}.repeat(2, 1).repeat({l}, 2); {x}.mean((1, 2), keepdims={keep}); nn.standardize({x}, (1, 2))
        jnp.pad({x}, [(0, 0), (1, {l}), ({l}, 1), (0, 0)]); {x}.transpose(0, 3, 1, 2); {x}.transpose(0, 2, 3, 1)
        {x} * w({s}, {x}.shape[3]) + w(4, {x}.shape[3]); {activation}({x})
        nn.dot_product_attention({x}, {x} + {y}, {x}, is_causal={flag})
    """.replace("{groups}", "feature_group_count={x}.shape[3]")),
    "movement": _family("fiub", 1, """
        {x}.transpose({order}); {x}.reshape(-1); {x}.reshape(-1, {x}.shape[-1]); {x}.reshape({x}.shape[0], -1)
        {x}.reshape(*{x}.shape[:-1], 2, -1); jnp.expand_dims({x}, {a}); jnp.flip({x}, {a}); jnp.roll({x}, {q}, {a})
        {x}[{l}:]; {x}[..., {l}:]; {x}[:-{l}]; {x}[..., :{k}]; {x}[::2]; {x}[..., ::-{l}]; {x}[0]; {x}[..., -1]
        lax.slice_in_dim({x}, 0, {n} // 2, axis={a}); lax.slice_in_dim({x}, 1, {n}, {k}, {a}); jnp.diff({x}, axis={a})
        jnp.concatenate([{x}, {x} * {y}], {a}); jnp.concatenate([{x}[1:], {x}[:1]]); jnp.stack([{x}, {x} + {y}], {a})
        jnp.tile({x}, {l}); {x}.repeat(2, {a}); jnp.broadcast_to({x}, ({k}, *{x}.shape)); jnp.pad({x}, (0, {l}))
        jnp.pad({x}, (1, 0), constant_values={k}); jnp.pad({x}, 1, 'edge'); jnp.split({x}, 2, {a})[1]
        lax.pad({x}, jnp.ones((), {x}.dtype), [({l} - 2, 1, {k} - 1)] + [(0, 0, 0)] * ({x}.ndim - 1))
        {x} * {n}; {x} + jnp.arange({x}.shape[-1]); jnp.where(jnp.arange({x}.shape[-1]) < {j}, {x}, {y})
    """),
    "indexing": _family("fiub", 1, """
        {x}[{j}]; {x}[..., {j}]; jnp.take({x}, {i}.reshape(-1)[:3], {a}, mode={mode}); {x}[np.array([0, -1, 0])]
        jnp.take_along_axis({x}, jnp.broadcast_to({i}, {x}.shape), {a}, mode={mode}); jnp.roll({x}, {j}, {a})
        lax.dynamic_slice_in_dim({x}, {j}, {l}, {a}); lax.dynamic_update_slice_in_dim({x}, ({x} * {y})[:1], {j}, 0)
        {x}.at[{j}].{update}({k}); {x}.at[..., 0].{update}({y}.max()); {x}.at[1:].{update}({x}[:-1])
        {x}.at[::2].{update}({k}); {x}.at[{i}.reshape(-1)].add({x}[0], mode={mode})
        jax.ops.segment_sum({x}.reshape(-1), jnp.broadcast_to({i}, {x}.shape).reshape(-1), {width})
        jax.ops.segment_{extreme}({x}.reshape(-1), jnp.broadcast_to({i}, {x}.shape).reshape(-1), 2)
    """),
}  # fmt: skip

# Here `g` is a new function of a value like `x`, and `h` one that also returns such a value. `row` and `next_row` are
# the same for `x[0]`.
TRANSFORMS = {
    "derivatives": _family("f", 0, """
        jax.grad(lambda u: {g}(u).sum())({x}); jax.grad(lambda u: ({g}(u) ** 2).mean())({x})
        jax.grad(lambda u: (jax.checkpoint({h})(u) * {y}).sum())({x}); jax.jvp({g}, ({x},), ({x} * 0.5 + 1,))[1]
    """),
    "loops": _family("fiub", 0, """
        lax.fori_loop(0, {k}, lambda _, u: {h}(u), {x}); lax.fori_loop(0, {j} % 4, lambda _, u: {h}(u), {x})
        lax.while_loop(lambda u: (u[0] < 3) & (u[1].sum() < {c}), lambda u: (u[0] + 1, {h}(u[1])), (0, {x}))[1]
        lax.fori_loop(0, {k}, lambda _, u: (u[1], {h}(u[0])), ({x}, {x}))[{l} - 1]
        lax.cond({p}, {h}, lambda u: u, {x}); lax.cond({x}.sum() > {c}, jnp.zeros_like, {h}, {x})
        lax.switch({j}, [{h}, jnp.ones_like, lambda u: {h}({h}(u))], {x})
    """),
    "rows": _family("fiub", 1, """
        jax.vmap({row})({x}); jax.vmap({row}, out_axes=-1)({x}); lax.map({row}, {x})
        lax.scan(lambda u, r: ({next_row}(u) + r, u), {x}[0], {x}, reverse={flag})[{l} - 1]
        lax.scan(lambda u, r: (u + {next_row}(r),) * 2, jnp.zeros_like({x}[0]), {x})[{l} - 1]
        lax.fori_loop(0, {x}.shape[0], lambda r, u: u.at[r].set({next_row}(u[r - {l}])), {x})
    """),
}  # fmt: skip
