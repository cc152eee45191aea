"""Published models in plain JAX, and real inputs for them. The weights come from Hugging Face.

Each function gives a model, the samples to quantize it with, and as many to score it on. The two sets come from
different photographs, or from different pages of text.
"""

from functools import partial
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import skimage
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

COUNT = 32
PHOTOGRAPHS = (
    ("astronaut", "chelsea", "gravel", "moon", "rocket", "retina"),
    ("brick", "camera", "clock", "coffee", "coins", "immunohistochemistry"),
)


def crops(names):
    """Squares from photographs that scikit-image ships, normalized as for ImageNet."""
    random, found = np.random.default_rng(0), []
    for number in range(COUNT):
        photo = np.atleast_3d(getattr(skimage.data, names[number % len(names)])()) / 255
        side = random.integers(min(photo.shape[:2]) // 2, min(photo.shape[:2]))
        top, left = (random.integers(size - side) for size in photo.shape[:2])
        square = skimage.transform.resize(photo[top : top + side, left : left + side], (224, 224), anti_aliasing=False)
        found.append((square - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225))
    return np.float32(found)[:, None]


def passages(repository, length):
    """Token ids from all over Python's language reference, which comes with Python."""
    text = " ".join(dict.fromkeys(" ".join(x.split()) for page in topics.values() for x in page.split("\n\n")))
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    ids = np.int32(tokenizer.encode(text).ids)
    return np.split(np.stack([part[None, :length] for part in np.array_split(ids, 2 * COUNT)]), 2)


class Checkpoint(dict):
    """A checkpoint's arrays, and the layers that read them by PyTorch's names."""

    def __init__(self, repository):
        super().__init__(load_file(hf_hub_download(repository, "model.safetensors")))

    def dense(self, name, x, transposed=True):
        weights = self[f"{name}.weight"]
        with jax.named_scope(name):
            return x @ (weights.T if transposed else weights) + self[f"{name}.bias"]

    def conv(self, name, x, stride=1, padded=True):
        filters = self[f"{name}.weight"].transpose(2, 3, 1, 0)
        padding, axes = [(len(filters) // 2 * padded,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        with jax.named_scope(name):
            return jax.lax.conv_general_dilated(x, filters, (stride, stride), padding, dimension_numbers=axes)

    def batch_norm(self, name, x):
        x = (x - self[f"{name}.running_mean"]) / np.sqrt(self[f"{name}.running_var"] + 1e-5)
        return x * self[f"{name}.weight"] + self[f"{name}.bias"]

    def layer_norm(self, name, x, epsilon):
        x -= x.mean(-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)
        return x * self[f"{name}.weight"] + self[f"{name}.bias"]


def attention(parts, is_causal=False):
    """Attention over (queries, keys, values), in heads of 64."""
    heads = (x.reshape(*x.shape[:2], -1, 64) for x in parts)
    return jax.nn.dot_product_attention(*heads, is_causal=is_causal).reshape(parts[0].shape)


def resnet18():
    net = Checkpoint("timm/resnet18.a1_in1k")

    def classify(x):
        x = jax.nn.relu(net.batch_norm("bn1", net.conv("conv1", x, 2)))
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(n, n) for n in (0, 1, 1, 0)])
        for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
            stride = 2 if f"{block}.downsample.0.weight" in net else 1
            y = jax.nn.relu(net.batch_norm(f"{block}.bn1", net.conv(f"{block}.conv1", x, stride)))
            if stride == 2:
                x = net.batch_norm(f"{block}.downsample.1", net.conv(f"{block}.downsample.0", x, 2))
            x = jax.nn.relu(x + net.batch_norm(f"{block}.bn2", net.conv(f"{block}.conv2", y)))
        return {"logits": net.dense("fc", x.mean((1, 2)))}

    return classify, *map(crops, PHOTOGRAPHS)


def dinov2_small():
    net = Checkpoint("facebook/dinov2-small")
    first, grid = np.split(net["embeddings.position_embeddings"], [1], 1)
    grid = np.asarray(jax.image.resize(grid.reshape(1, 37, 37, -1), (1, 16, 16, 384), "cubic", antialias=False))

    def embed(x):
        patches = "embeddings.patch_embeddings.projection"
        x = net.conv(patches, x, 14, padded=False) + net[f"{patches}.bias"] + grid
        x = jnp.concatenate([net["embeddings.cls_token"] + first, x.reshape(1, 256, -1)], 1)
        for layer in (f"encoder.layer.{number}" for number in range(12)):
            y = net.layer_norm(f"{layer}.norm1", x, 1e-6)
            y = attention([net.dense(f"{layer}.attention.attention.{part}", y) for part in ("query", "key", "value")])
            x += net.dense(f"{layer}.attention.output.dense", y) * net[f"{layer}.layer_scale1.lambda1"]
            y = jax.nn.gelu(net.dense(f"{layer}.mlp.fc1", net.layer_norm(f"{layer}.norm2", x, 1e-6)), approximate=False)
            x += net.dense(f"{layer}.mlp.fc2", y) * net[f"{layer}.layer_scale2.lambda1"]
        return {"embedding": net.layer_norm("layernorm", x[:, 0], 1e-6)}

    return embed, *map(crops, PHOTOGRAPHS)


def distilgpt2():
    net, length = Checkpoint(repository := "distilbert/distilgpt2"), 64

    def predict(x):
        table = jnp.asarray(net["transformer.wte.weight"])
        x = table[x] + net["transformer.wpe.weight"][:length]
        for layer in (f"transformer.h.{number}" for number in range(6)):
            y = net.dense(f"{layer}.attn.c_attn", net.layer_norm(f"{layer}.ln_1", x, 1e-5), transposed=False)
            x += net.dense(f"{layer}.attn.c_proj", attention(jnp.split(y, 3, -1), is_causal=True), transposed=False)
            y = net.dense(f"{layer}.mlp.c_fc", net.layer_norm(f"{layer}.ln_2", x, 1e-5), transposed=False)
            x += net.dense(f"{layer}.mlp.c_proj", jax.nn.gelu(y), transposed=False)
        return {"logits": net.layer_norm("transformer.ln_f", x[:, -16:], 1e-5) @ table.T}

    return predict, *passages(repository, length)


def wav2vec2_base():
    """Speech of any length from 400 samples, at 16 kHz, to the logits of its letters. It comes without inputs."""
    net, gelu = Checkpoint("facebook/wav2vec2-base-960h"), partial(jax.nn.gelu, approximate=False)

    def conv(x, filters, stride=1, padding="VALID", groups=1):
        axes = ("NWC", "OIW", "NWC")
        return jax.lax.conv_general_dilated(x, filters, [stride], padding, None, None, axes, groups)

    def transcribe(sound):
        x, layers = sound[..., None], "wav2vec2.feature_extractor.conv_layers"
        for number, stride in enumerate((5, 2, 2, 2, 2, 2, 2)):
            x = conv(x, net[f"{layers}.{number}.conv.weight"], stride)
            if number == 0:
                x = jax.nn.standardize(x, 1, epsilon=1e-5)
                x = x * net[f"{layers}.0.layer_norm.weight"] + net[f"{layers}.0.layer_norm.bias"]
            x = gelu(x)
        x = net.layer_norm("wav2vec2.feature_projection.layer_norm", x, 1e-5)
        x = net.dense("wav2vec2.feature_projection.projection", x)
        gain, direction, bias = (
            net[f"wav2vec2.encoder.pos_conv_embed.conv.{part}"] for part in ("weight_g", "weight_v", "bias")
        )
        filters = gain * direction / np.linalg.norm(direction, axis=(0, 1), keepdims=True)
        x += gelu(conv(x, filters, padding=[(64, 64)], groups=16)[:, :-1] + bias)
        x = net.layer_norm("wav2vec2.encoder.layer_norm", x, 1e-5)
        for layer in (f"wav2vec2.encoder.layers.{number}" for number in range(12)):
            y = attention([net.dense(f"{layer}.attention.{part}_proj", x) for part in "qkv"])
            x = net.layer_norm(f"{layer}.layer_norm", x + net.dense(f"{layer}.attention.out_proj", y), 1e-5)
            y = gelu(net.dense(f"{layer}.feed_forward.intermediate_dense", x))
            y = net.dense(f"{layer}.feed_forward.output_dense", y)
            x = net.layer_norm(f"{layer}.final_layer_norm", x + y, 1e-5)
        return {"logits": net.dense("lm_head", x)}

    return transcribe


MODELS = {model.__name__: model for model in (resnet18, dinov2_small, distilgpt2)}
