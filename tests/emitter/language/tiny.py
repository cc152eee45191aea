"""A language model of two layers with random weights, written in the ways that users write theirs."""

import json
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from jax2tflite import emitter
from jax2tflite.schemas import Options

LAYERS, HEADS, SHARED, WIDTH, VOCABULARY = 2, 4, 2, 16, 320
MODEL = HEADS * WIDTH
TEXT = "The quick brown fox jumps over the lazy dog, and then it sleeps in the warm sun until the evening comes. "
TEMPLATE = (
    "{% for m in messages %}{{ '<s>' + m['role'] + '\n' + m['content'] | trim + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
spec = jax.ShapeDtypeStruct


@cache
def weights():
    random = np.random.default_rng(0)
    sizes = {"q": (MODEL, MODEL), "k": (MODEL, SHARED * WIDTH), "v": (MODEL, SHARED * WIDTH), "o": (MODEL, MODEL)}
    layers = {name: np.float32(random.normal(0, MODEL**-0.5, (LAYERS, *size))) for name, size in sizes.items()}
    return np.float32(random.normal(0, 0.3, (VOCABULARY, MODEL))), layers


def write_slice(cache, rows, positions):
    return jax.lax.dynamic_update_slice(cache, rows, (0, positions[0], 0, 0))


def layer(x, w, positions, keys, values, write=write_slice, visible=None):
    h = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5)
    q, k, v = ((h @ w[name]).reshape(*x.shape[:2], -1, WIDTH) for name in "qkv")
    keys, values = write(keys, k.astype(keys.dtype), positions), write(values, v.astype(values.dtype), positions)
    visible = jnp.arange(keys.shape[1]) <= positions[:, None] if visible is None else visible
    mixed = jax.nn.dot_product_attention(q, keys.astype(q.dtype), values.astype(q.dtype), mask=visible[None, None])
    return x + jnp.tanh(mixed.reshape(x.shape) @ w["o"]), keys, values


def embedded(tokens, positions):
    return jnp.asarray(weights()[0])[tokens] + 0.3 * jnp.sin(positions[:, None] * np.linspace(0, 1, MODEL, dtype="f"))


def layer_weights(i):
    return {name: each[i] for name, each in weights()[1].items()}


def logits(x):
    """The table is tied. Without the reversal, each token would predict itself."""
    return x[..., ::-1] @ weights()[0].T


def step(tokens, positions, cache, **how):
    x, cache = embedded(tokens, positions), dict(cache)
    for i in range(LAYERS):
        x, cache[f"k{i}"], cache[f"v{i}"] = layer(x, layer_weights(i), positions, cache[f"k{i}"], cache[f"v{i}"], **how)
    return {"logits": logits(x), "cache": cache}


def caches(rows, dtype=np.float32, batch=1):
    return {f"{part}{i}": spec((batch, rows, SHARED, WIDTH), dtype) for part in "kv" for i in range(LAYERS)}


def sizes(constraints=("c >= t",)):
    return jax.export.symbolic_shape("t, c", constraints=constraints)


def inputs(length):
    return spec((1, length), np.int32), spec((length,), np.int32)


def exported(function, *specs):
    return bytes(jax.export.export(jax.jit(function))(*specs).serialize())


@cache
def usual():
    t, c = sizes()
    return exported(step, *inputs(t), caches(c))


def write_tokenizer(folder, adds_start=False, **settings):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<b>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    if adds_start:
        tokenizer.post_processor = processors.TemplateProcessing(single="<b> $A", special_tokens=[("<b>", 0)])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<b>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def convert(folder: Path, artifacts, text=TEXT * 2, **options):
    """The report. The model is `model.litertlm` in the folder, which gets a tokenizer if it has none."""
    if not (folder / "tokenizer.json").exists():
        write_tokenizer(folder)
    paths = {}
    for name, content in (artifacts if isinstance(artifacts, dict) else {"step": artifacts}).items():
        (path := paths.setdefault(name, folder / f"{name}.jaxexport")).write_bytes(content)
    samples = [folder / "samples.txt"] if text is not None else []
    for path in samples:
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    options = Options(**{"format": "litertlm", "backend": "direct", **options})
    return emitter.convert(paths, folder / "model.litertlm", options, tokenizer=folder, samples=samples)
