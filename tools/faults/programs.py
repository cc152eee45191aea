"""Tiny functions that together cover most of the compiler, each simple enough not to mask a mutant."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from jax.scipy import special

_TYPES = {"": "float32", "i": "int32", "u": "uint32", "b": "bool", "c": "complex64", "h": "float16", "g": "bfloat16"}
_TYPES |= {"s": "int8", "t": "uint8"}


@dataclasses.dataclass(frozen=True)
class Program:
    source: str
    spelled: str
    """Each argument as a letter for its type, if that is not float32, and its shape. `n` is symbolic."""
    is_strict: bool = False

    def __str__(self) -> str:
        return f"{self.source} of {self.spelled}{', strict' if self.is_strict else ''}"

    @property
    def function(self) -> Callable[..., Any]:
        function = eval(f"lambda {', '.join('xy'[: len(self.spelled.split())])}: ({self.source})")
        return lambda *arguments: jax.tree.leaves(function(*arguments))

    def arguments(self, size: Any) -> list[Any]:
        return [
            jax.ShapeDtypeStruct(
                [size if n == "n" else int(n) for n in shape.split(",") if n], jnp.dtype(_TYPES[letter])
            )
            for letter, shape in re.findall(r"(\w?)\[(.*?)\]", self.spelled)
        ]

    def export(self) -> bytes:
        arguments = self.arguments(jax.export.symbolic_shape("n")[0])
        return bytes(jax.export.export(jax.jit(self.function))(*arguments).serialize())


def w(*shape: int) -> Any:
    """Weights."""
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape) / 2, jnp.float32)


def conv(x: Any, *shape: int, strides: Any = (1, 1), padding: Any = "SAME", **how: Any) -> Any:
    return lax.conv_general_dilated(x, w(*shape), strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"), **how)


def pool(x: Any, op: Any, window: int, stride: int, padding: Any = "SAME", **how: Any) -> Any:
    start = {lax.add: 0.0, lax.max: -np.inf, lax.min: np.inf}[op]
    return lax.reduce_window(x, start, op, (1, window, window, 1), (1, stride, stride, 1), padding, **how)


def normal(x: Any, axes: Any = -1) -> Any:
    return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + 1e-3)


def definite(x: Any) -> Any:
    return jnp.tanh(x) @ jnp.tanh(x).T + jnp.eye(len(x))


NAMES = (lax, nn, special)
"""The sources below use these."""

# By the arguments that they take, one source after another.
_SOURCES = {
    "[3,8]": """
        jnp.expm1(x); jnp.log1p(x); jnp.cbrt(x); jnp.tan(x); lax.erf(x); lax.erfc(x); lax.erf_inv(x); x**3.0
        jnp.arcsin(x); jnp.arcsinh(x); jnp.cosh(x); lax.round(x); jnp.sign(x); lax.rsqrt(x); jnp.log(x)
        special.gammaln(x); x.astype(int); x.astype(jnp.uint8); x.astype(jnp.float16) * 3
        x.astype(jnp.bfloat16).astype(float); -(-x) - 0; lax.reduce_precision(x, 4, 3); lax.clamp(-1.0, x, 2.0)
        jnp.isfinite(jnp.log(x)); jnp.nan_to_num(x / x[::-1]); nn.gelu(x); nn.gelu(x, False); nn.silu(x)
        nn.hard_swish(x); nn.relu6(x); nn.leaky_relu(x, 0.2); nn.elu(x); nn.softplus(x); nn.selu(x)
        jnp.where(x > 0, x, 0); jnp.clip(x, 0, 7); jnp.maximum(x, 1e-2); nn.relu(x * x[::-1]); jnp.where(x > 1, x, 3)
        jnp.where(x <= 0, 2 * x, x * x); nn.softmax(x, 0); nn.log_softmax(x); nn.logsumexp(x, 1); x.mean(1)
        x.sum(0) / 4; x.prod(1); x.argmax(1); x.argmin(0); (x > 0).any(1); x.max(1, initial=0.5); jnp.cumsum(x, 1)
        lax.cummax(x, 1, reverse=True); lax.cumsum(x, 0, reverse=True); jnp.cumprod(jnp.tanh(x), 1); jnp.sort(x)
        jnp.argsort(x, 0); jnp.argsort(x, descending=True); lax.top_k(x, 3); jnp.lexsort(x); jnp.fft.rfft(x)
        jnp.fft.rfft(x[:, 1:]); jnp.fft.irfft(x); jnp.fft.fft2(x); abs(jnp.fft.rfft(x)); x[:, 1:][:, 1:6:2]
        x[::-1, ::-2]; x.T.reshape(2, 4, 3).T; jnp.concatenate([x, 2 * x], 1)[:, 9:12]; x[:, np.arange(2, 6)]
        lax.pad(x, 1.5, [(1, -1, 1), (-2, 3, 0)]); jnp.pad(jnp.pad(x, 1), (2, 0))[1:]; jnp.tile(x, (2, 1))[1::2]
        jnp.tril(x); jnp.broadcast_to(x[:, None], (3, 2, 8)).transpose(1, 2, 0)[:, ::-1].sum(0); x.at[1].set(x[0])
        x.at[:, 2:5].add(1); x[:, np.array([5, 1, 1])]; jnp.roll(x, 3, 1); jnp.repeat(x, 2, 1); x.view(jnp.uint8)
        (x > 0).astype(float) > 0.5; nn.relu((x @ w(8, 4) - w(4)) * (w(1, 4) + 2)); nn.relu6(x @ w(8, 4) / 3) + 1
        (x @ w(8, 2), jnp.tanh(x @ w(8, 3))); nn.relu(x @ w(8, 4)) * w(4) + 1; (normal(x) * w(8) + w(1, 8)) @ w(8, 5)
        w(5, 3) @ x; jnp.tanh(x @ w(8, 6))[-1, 2:]; x * (lax.rsqrt((x * x).mean(1, keepdims=True) + 1e-3) * w(8))
        x / jnp.sqrt(x * x + 1); (x.T + 1).T * w(8)
        lax.scan(lambda h, r: (jnp.tanh(h @ w(3, 3) + r @ w(3, 3).T), h), w(3), jnp.tile(x.T, (2, 1)))
        lax.scan(lambda h, m: (jnp.tanh(h @ m), None), x, w(3, 8, 8))[0]
        lax.cond(x.sum() > 0, jnp.sin, lambda v: v * 2, x)
        lax.while_loop(lambda v: v.max() < 9, lambda v: abs(v) + 1, x)
        jax.grad(lambda v: jnp.tanh(v @ w(8, 2)).max(1).sum())(x); jnp.where(x[:, :1] > 0, x @ w(8, 4), 0)
    """,
    "[3,8] [3,8]": """
        x % y; x // y; lax.rem(x, y); jnp.arctan2(x, y); abs(x) ** y; jnp.hypot(x, y); x >= y; ~(x / y < 1)
        jnp.einsum("ij,ik->kj", x, y); jnp.einsum("ij,ij->i", x, y); jnp.minimum(x, y); jnp.where(x != y, x, 1)
        nn.softmax(jnp.where(jnp.tri(3, dtype=bool), x @ y.T / 3, -1e30)) @ y; jnp.nextafter(x, y).view(int)
    """,
    "[3,8] b[3,8]": """
        jnp.where(~y, x, 2); nn.softmax(x, where=y); x.mean(1, where=y | (x > 0)); (y & (x > 0)) ^ y[::-1]; y > (x > 0)
    """,
    "i[12] i[12]": """
        x // y; x % y; lax.div(x, y); lax.rem(x, y); x << y; x >> y; lax.shift_right_logical(x, y); x & y; x | y
        x ** (y % 5); (x + y) - y; jnp.sign(x) * abs(y); lax.clz(x); lax.population_count(x); jnp.clip(x, 0, 5) % 6 < y
        jnp.clip(x, 0, 7) // 4; (jnp.clip(x, 0, 5) < 5, jnp.clip(y, 0, 5) <= 5); x.astype(jnp.int8).astype(int) * -y
        x.reshape(3, 4) @ y.reshape(4, 3); jnp.cumsum(x); (x & 255) | (y << 8); jnp.argsort(x); ~x ^ 5; x & 12
    """,
    "u[12] u[12]": """
        x // y; x % y; x < y; x >> y; x.astype(float); jnp.maximum(x, y); x.argmax(); x.astype(jnp.uint8) + 200
    """,
    "s[12] t[12]": """
        x * x + 3; y - 7; x >> 2; (x.astype(float), y.astype(jnp.int8)); lax.shift_right_logical(x, x)
        x[:, None] @ x[None]
    """,
    "c[12] c[12]": """
        x * y; x / y; abs(x); jnp.sign(x); jnp.exp(x); jnp.expm1(x); jnp.log(x); jnp.log1p(x); jnp.sqrt(x); jnp.sin(x)
        jnp.cos(x); jnp.tan(x); jnp.tanh(x); lax.rsqrt(x); jnp.fft.ifft(x); jnp.fft.fft(x[:8]); x @ y
        jnp.where(x == y, 1, x.conj())
    """,
    "h[12] g[12]": """
        (x * x + x, y * y - 1); (x > 0.3, y.astype(jnp.float16)); y.view(jnp.uint16)
    """,
    "[6,4] i[5]": """
        x[y]; jnp.take(x, y, 1, mode="fill", fill_value=7); x[y, y]
        jnp.take_along_axis(x[:5], y[:, None], 1, mode="clip"); x.at[y].add(x[:5]); x.at[y].set(x[1:])
        x.at[y, y].max(0.5); x.at[y].mul(2); x.at[y[0]].set(3); nn.one_hot(y, 6) @ x
        lax.dynamic_slice(x, (y[0], y[1]), (2, 3)); lax.dynamic_update_slice(x, x[:2, :3] + 1, (y[0], y[1]))
        jnp.tanh(w(9, 4))[y]; jax.vmap(lambda i: lax.dynamic_slice_in_dim(x, i, 2))(y)
        lax.switch(y[0], [jnp.sin, jnp.cos, jnp.abs], x)
        lax.fori_loop(0, y[0] % 7, lambda i, v: v.at[i].add(v[i - 1]), x)
        jnp.where(jnp.arange(4) < y[:, None], x[:5], -1)
    """,
    "[1,6,6,4]": """
        nn.relu(conv(x, 3, 3, 4, 2) * w(2) + 1); conv(x, 2, 3, 4, 3, strides=(2, 1), padding=((1, 0), (2, 1)))
        conv(x, 3, 3, 1, 8, feature_group_count=4); conv(x, 2, 2, 2, 4, feature_group_count=2, rhs_dilation=(2, 1))
        lax.conv_transpose(x, w(3, 3, 4, 2), (2, 2), "SAME")
        lax.conv_transpose(x, w(2, 3, 4, 2), (3, 2), "VALID") + w(2)
        conv(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), 3, 3, 4, 2, padding="VALID")
        conv(x, 1, 1, 4, 3).mean((1, 2))
        lax.conv(nn.relu(lax.conv(x, w(3, 6, 2, 2), (1, 1), "SAME") + w(3, 1, 1)), w(2, 3, 1, 1), (1, 1), "SAME").max(2)
        pool(x, lax.max, 3, 2); pool(x, lax.min, 2, 1); pool(x, lax.add, 2, 2) / 4
        pool(nn.relu(x), lax.max, 3, 2, ((0, 0), (1, 1), (1, 1), (0, 0)))
        pool(x, lax.add, 3, 2) / pool(jnp.ones_like(x), lax.add, 3, 2)
        pool(x, lax.max, 2, 1, "VALID", window_dilation=(1, 2, 2, 1))
        jax.grad(lambda v: (pool(v, lax.max, 3, 2) * w(3, 3, 4)).sum())(x)
        jax.grad(lambda v: (conv(v, 3, 3, 4, 2, strides=(2, 2)) ** 2).sum())(x)
        jax.image.resize(x, (1, 12, 12, 4), "nearest"); conv(jax.image.resize(x, (1, 12, 9, 4), "bilinear"), 1, 1, 4, 2)
        x.reshape(1, 6, 6, 2, 2, 1).swapaxes(2, 3).reshape(1, 12, 12, 1)
        normal(x.reshape(1, 6, 6, 2, 2), (1, 2, 4)).reshape(x.shape) * w(4)
        nn.dot_product_attention(x, x[:, :, :2], x[:, :, 2:4], is_causal=True); conv(x, 3, 3, 4, 2)[:, 2:4, 1:]
    """,
    "[2,1,2,1,3,1,2] [1,2,1,3,1,2,2]": """
        jnp.where(x > y, x * y, y); (x - y).transpose(6, 0, 5, 2, 4, 3, 1)[1:, :, ::-1]; jnp.pad(x, (0, 1)); x @ y.mT
    """,
    "[4,4]": """
        jnp.linalg.cholesky(definite(x)); jnp.linalg.solve(definite(x), x); jnp.linalg.qr(jnp.tanh(x) + 5 * jnp.eye(4))
        jnp.linalg.eigvalsh(x); jnp.linalg.svdvals(x[:3]); jnp.linalg.slogdet(definite(x)[::-1])
    """,
    "u[2]": """
        jax.random.bits(x, (5,)); jax.random.normal(x, (6,)); jax.random.randint(x, (6,), -3, 90)
    """,
    "[n,4]": """
        x[::-1] + jnp.arange(x.shape[0])[:, None]; x.mean(0); x[1:] * x[:-1]; x[::2]; jnp.pad(x, 1).reshape(-1, 3)
        x[-1]; x.T @ x; jnp.cumsum(x, 0); jnp.sort(x, 0); lax.scan(lambda h, r: (h / 2 + r, h), w(4), x)
        x[: x.shape[0] // 2].sum(0); jnp.tril(x @ x.T); pool(x[None, :, :, None], lax.max, 3, 2)
        conv(x[None, :, :, None], 3, 2, 1, 2, strides=(2, 1)); jnp.concatenate([x, x])[1:]
    """,
}
_STRICT = {
    "[3,8]": """
        jnp.exp(x); jnp.log(x); jnp.sqrt(x); lax.rsqrt(x); jnp.sin(x); jnp.tanh(x); x.max(1); x.argmax(1); x.astype(int)
        jnp.sign(x); 1 / -x
    """,
    "[3,8] [3,8]": """
        jnp.maximum(x, y); jnp.minimum(x, y); x @ w(8, 2) + y[:, :2]
    """,
    "[1,6,6,4]": """
        pool(x, lax.max, 2, 2)
    """,
}

PROGRAMS = [
    Program(source.strip(), spelled, sources is _STRICT)
    for sources in (_SOURCES, _STRICT)
    for spelled, text in sources.items()
    for source in re.split(r"[;\n]", text.strip())
]
