"""GPT-2 with its published weights, in a loop of our own. Run it in an empty folder.

python language_model.py [NAME]
"""

import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from stepping import Stepper
from tokenizers import Tokenizer

CONTEXT = 128
name = sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2"
files = ["*config.json", "tokenizer.json", "model.safetensors"]
folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))
config, params = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def step(params, tokens, positions, cache):
    """Writes the tokens into the cache at their positions, and predicts the one after them."""
    params = {key.removeprefix("transformer."): each for key, each in params.items()}

    def dense(name, x):
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def normed(name, x):
        return jax.nn.standardize(x, epsilon=1e-5) * params[f"{name}.weight"] + params[f"{name}.bias"]

    x, cache = params["wte.weight"][tokens] + params["wpe.weight"][positions], dict(cache)
    visible = jnp.arange(CONTEXT) <= positions[:, None]
    for i in range(config["n_layer"]):
        mixed = dense(f"h.{i}.attn.c_attn", normed(f"h.{i}.ln_1", x))[0]
        q, k, v = (
            each.reshape(tokens.shape[1], config["n_head"], -1).swapaxes(0, 1) for each in jnp.split(mixed, 3, -1)
        )
        for part, rows in ((f"k{i}", k), (f"v{i}", v)):
            cache[part] = jax.lax.dynamic_update_slice(cache[part], rows, (0, positions[0], 0))
        scores = jnp.where(visible, q @ cache[f"k{i}"].mT / q.shape[-1] ** 0.5, -1e30)
        x += dense(f"h.{i}.attn.c_proj", (jax.nn.softmax(scores) @ cache[f"v{i}"]).swapaxes(0, 1).reshape(x.shape))
        x += dense(f"h.{i}.mlp.c_proj", jax.nn.gelu(dense(f"h.{i}.mlp.c_fc", normed(f"h.{i}.ln_2", x))))
    return {"logits": normed("ln_f", x[:, -1]) @ params["wte.weight"].T, "cache": cache}


# 1. Export one step for any number of tokens. The cache has its heads first, as the products read it.
shape = config["n_head"], CONTEXT, config["n_embd"] // config["n_head"]
cache = {f"{part}{i}": np.zeros(shape, np.float32) for part in "kv" for i in range(config["n_layer"])}
(t,), spec = jax.export.symbolic_shape("t", constraints=[f"t <= {CONTEXT}"]), jax.ShapeDtypeStruct
exported = jax.export.export(jax.jit(step))(params, spec((1, t), np.int32), spec((t,), np.int32), cache)
Path("step.jaxexport").write_bytes(exported.serialize())

# 2. Convert it.
command = ["jax2tflite", "convert", "step.jaxexport", "--weights", folder, "--backend", "direct", "-o", "lm.tflite"]
subprocess.run(command, check=True)

# 3. Generate, and then go on from there.
tokenizer, model, tokens = Tokenizer.from_file(str(folder / "tokenizer.json")), Stepper("lm.tflite"), []
for prompt in ("The capital of France is", " And then"):
    tokens += (given := tokenizer.encode(prompt).ids)
    tokens += model.generate(given, most=10)
print("text:", tokenizer.decode(tokens))

# The last token is the one that JAX predicts from all the others.
logits = jax.jit(step)(params, np.int32([tokens[:-1]]), np.arange(len(tokens) - 1), cache)["logits"]
assert logits.argmax() == tokens[-1]
