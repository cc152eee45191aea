"""A Llama model with its published weights, from one JAX function to a conversation in LiteRT-LM.

python chat_model.py [NAME]
"""

import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import litert_lm
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download(name):
    return Path(
        snapshot_download(name, allow_patterns=["*config.json", "tokenizer.json", "*.jinja", "model.safetensors"])
    )


def export(folder):
    """The step function, for any number of tokens and any length of the cache. It holds no weights."""
    config = json.loads((folder / "config.json").read_text())
    width = config["hidden_size"] // config["num_attention_heads"]

    def normed(x, scale):
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * scale

    def rotated(x, positions):
        angle = positions[:, None, None] * np.float32(config["rope_theta"] ** -(np.arange(0, width, 2) / width))
        low, high, cos, sin = *jnp.split(x, 2, -1), jnp.cos(angle), jnp.sin(angle)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    def step(params, tokens, positions, cache):
        table, written = params["model.embed_tokens.weight"], []
        x = table[tokens]
        for i, (keys, values) in enumerate(cache):
            w = {key.split(".")[-2]: each for key, each in params.items() if key.startswith(f"model.layers.{i}.")}
            h = normed(x, w["input_layernorm"])
            q, k, v = ((h @ w[f"{name}_proj"].T).reshape(*tokens.shape, -1, width) for name in "qkv")
            keys = jax.lax.dynamic_update_slice(keys, rotated(k, positions), (0, positions[0], 0, 0))
            values = jax.lax.dynamic_update_slice(values, v, (0, positions[0], 0, 0))
            written.append((keys, values))
            visible = jnp.arange(keys.shape[1]) <= positions[:, None]
            mixed = jax.nn.dot_product_attention(rotated(q, positions), keys, values, mask=visible[None, None])
            x += mixed.reshape(x.shape) @ w["o_proj"].T
            h = normed(x, w["post_attention_layernorm"])
            x += (jax.nn.silu(h @ w["gate_proj"].T) * (h @ w["up_proj"].T)) @ w["down_proj"].T
        logits = normed(x, params["model.norm.weight"]) @ params.get("lm_head.weight", table).T
        return {"logits": logits, "cache": written}

    (t, c), spec = jax.export.symbolic_shape("t, c", constraints=["c >= t"]), jax.ShapeDtypeStruct
    with safe_open(folder / "model.safetensors", "numpy") as file:
        params = {key: spec(file.get_slice(key).get_shape(), np.float32) for key in file.offset_keys()}
    cache = [(spec((1, c, config["num_key_value_heads"], width), np.float32),) * 2] * config["num_hidden_layers"]
    return jax.export.export(jax.jit(step))(params, spec((1, t), np.int32), spec((t,), np.int32), cache)


if __name__ == "__main__":
    folder = download(sys.argv[1] if sys.argv[1:] else NAME)
    Path("step.jaxexport").write_bytes(export(folder).serialize())
    flags = ["--format", "litertlm", "--weights", folder, "--tokenizer", folder, "--quantize", "int8_weights"]
    subprocess.run(["jax2tflite", "convert", "step.jaxexport", *flags, "-o", "chat.litertlm"], check=True)
    with litert_lm.Engine("chat.litertlm") as engine, engine.create_conversation(max_output_tokens=32) as talk:
        print("answer:", talk.send_message("What is the capital of France?")["content"][0]["text"])
