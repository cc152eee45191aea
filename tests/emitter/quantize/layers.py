"""Ordinary layers, each between two others, with seeded weights and samples."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tests.emitter.quantize.models import Subject
from tests.support import rand

IMAGE, TOKENS = (1, 12, 12, 3), (1, 12, 8)


def on_images(layer):
    return lambda x: nn.Conv(4, (1, 1))(layer(nn.Conv(16, (3, 3))(x))), IMAGE


def on_tokens(layer):
    return lambda x: nn.Dense(8)(layer(nn.Dense(32)(x))), TOKENS


def attention(mask):
    def layer(x):
        scores = jnp.einsum("bqc,bkc->bqk", nn.Dense(16)(x), nn.Dense(16)(x)) / 4
        return nn.softmax(mask(scores)) @ x

    return on_tokens(layer)


def resize(size, method):
    return on_images(lambda x: jax.image.resize(x, (1, *size, 16), method))


CAUSAL = np.tril(np.ones((12, 12), bool))
LAYERS = {
    "layer norm": on_tokens(lambda x: nn.LayerNorm()(x)),
    "two-pass layer norm": on_tokens(lambda x: (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 1e-5)),
    "rms norm": on_tokens(lambda x: nn.RMSNorm()(x)),
    "norm of rows of all sizes": on_tokens(lambda x: nn.RMSNorm()(x * np.geomspace(1, 30, 12)[:, None])),
    "norm of an outlier": on_tokens(
        lambda x: nn.LayerNorm()(x + np.pad(np.float32([[200]]), ((0, 11), (0, 31))))[:, 1:]
    ),
    "gelu of an outlier": on_tokens(lambda x: nn.gelu(x + np.pad(np.float32([[60]]), ((0, 11), (0, 31))))[:, ::-1] / 2),
    "norm of padding": on_tokens(lambda x: nn.LayerNorm()(jnp.pad(x, ((0, 0), (0, 4), (0, 0))))),
    "norm of pixels": on_images(lambda x: nn.LayerNorm()(x)),
    "norm of a batch": (lambda x: nn.Dense(8)(nn.LayerNorm()(nn.Dense(32)(x))), (3, 12, 8)),
    "group norm": on_images(lambda x: nn.GroupNorm(4)(x)),
    "instance norm": on_images(lambda x: nn.InstanceNorm()(x)),
    "l2 normalization": on_tokens(lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True)),
    "safe l2 normalization": on_tokens(lambda x: x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)),
    "mask by where": attention(lambda x: jnp.where(CAUSAL, x, -jnp.inf)),
    "inverted mask": attention(lambda x: jnp.where(~CAUSAL, -1e9, x)),
    "added mask": attention(lambda x: x + np.where(CAUSAL, np.arange(12) / 8, -1e9)),
    "flax attention": on_tokens(lambda x: nn.MultiHeadDotProductAttention(4)(x, mask=nn.make_causal_mask(x[..., 0]))),
    **{
        name: on_images(getattr(jax.nn, name))
        for name in ("gelu", "silu", "elu", "leaky_relu", "hard_sigmoid", "hard_swish", "hard_tanh", "relu6")
    },
    "exact gelu": on_images(functools.partial(nn.gelu, approximate=False)),
    "prelu": on_images(lambda x: jnp.where(x >= 0, x, np.linspace(0.1, 0.5, 16) * x)),
    "steep prelu": on_images(lambda x: jnp.where(x < 0, np.linspace(0.1, 1.5, 16) * x, x)),
    "flax prelu": on_images(lambda x: nn.PReLU()(x)),
    "log softmax": (lambda x: nn.log_softmax(nn.Dense(10)(x)), TOKENS),
    "confident log softmax": (lambda x: nn.log_softmax(8 * nn.Dense(10)(x)), TOKENS),
    "division": on_images(lambda x: -jnp.tanh(x) / np.linspace(1, 3, 16) + x),
    "padded max pool": on_images(lambda x: nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))),
    "same max pool": on_images(lambda x: nn.max_pool(x, (3, 3), (1, 1), "SAME")),
    "padded average pool": on_images(lambda x: nn.avg_pool(x, (3, 3), (1, 1), "SAME")),
    "global max pool": on_images(lambda x: x.max((1, 2), keepdims=True)),
    "bilinear by 2": resize((24, 24), "bilinear"),
    "bilinear by 4": resize((48, 48), "bilinear"),
    "nearest by 2": resize((24, 24), "nearest"),
    "nearest by 3": resize((36, 24), "nearest"),
    "stride of 4": on_images(lambda x: nn.Conv(8, (5, 5), 4)(x)),
    "depthwise stride of 4": on_images(lambda x: nn.Conv(16, (5, 5), 4, feature_group_count=16)(x)),
    "pool with a stride of 4": on_images(lambda x: nn.max_pool(x, (5, 5), (4, 4), "SAME")),
    "grouped convolution": on_images(lambda x: nn.Conv(16, (3, 3), feature_group_count=4)(x)),
    "dilated convolution": on_images(lambda x: nn.Conv(16, (3, 3), kernel_dilation=4)(x)),
    "transposed by 2": on_images(lambda x: nn.ConvTranspose(8, (3, 3), (2, 2))(x)),
    "transposed by 4": on_images(lambda x: nn.ConvTranspose(8, (4, 4), (4, 4))(x)),
    "pixel shuffle": on_images(lambda x: x.reshape(1, 12, 12, 2, 2, 4).swapaxes(2, 3).reshape(1, 24, 24, 4)),
    "broadcast": on_tokens(lambda x: jnp.concatenate([x, jnp.broadcast_to(x.mean(1, keepdims=True), x.shape)], -1)),
    "squeeze and excitation": on_images(
        lambda x: (x * nn.sigmoid(nn.Dense(16)(x.mean((1, 2), keepdims=True)))).mean((1, 2), keepdims=True)
    ),
    "cell with a bias": on_tokens(
        lambda x: jnp.tanh(nn.Dense(8)(x[:, 0]) + nn.Dense(8, use_bias=False)(x[:, 1]) + np.linspace(-1, 1, 8))
    ),
    "mean of a gru": on_tokens(lambda x: nn.RNN(nn.GRUCell(8))(x).mean(1)),
    "initial state in the output": on_tokens(lambda x: jnp.concatenate([jnp.zeros((1, 1, 32)), x], 1)),
    "gru": on_tokens(lambda x: nn.RNN(nn.GRUCell(16))(x)),
    "lstm": on_tokens(lambda x: nn.RNN(nn.OptimizedLSTMCell(16))(x)[:, -1]),
    "bidirectional": on_tokens(lambda x: nn.Bidirectional(nn.RNN(nn.LSTMCell(8)), nn.RNN(nn.GRUCell(8)))(x)),
}


def network(body, samples):
    class Network(nn.Module):
        @nn.compact
        def __call__(self, *x):
            return body(*x)

    def weights(path, x):
        noise = rand(*x.shape, seed=sum(map(ord, jax.tree_util.keystr(path))))
        return noise / np.float32(np.prod(x.shape[:-1])) ** 0.5 if x.ndim > 1 else 0.5 + np.tanh(noise) / 4

    params = jax.tree.map_with_path(weights, jax.eval_shape(Network().init, jax.random.key(0), *samples[0]))
    return Subject(lambda *x: Network().apply(params, *x), *samples)


@functools.cache
def subject(name):
    body, shape = LAYERS[name]
    return network(body, [(rand(*shape, seed=seed),) for seed in range(8)])
