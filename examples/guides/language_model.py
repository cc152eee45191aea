"""A language model as one file: one signature reads the prompt, and one adds a token. Run it in an empty folder."""

import subprocess

import jax
import jax.numpy as jnp
import numpy as np
from ai_edge_litert.interpreter import Interpreter

WORDS, WIDTH, CONTEXT = 500, 64, 32
rng = np.random.default_rng(0)
embedding, places = (jnp.asarray(rng.normal(0, 0.3, (n, WIDTH)), jnp.float32) for n in (WORDS, CONTEXT))
query, key, value, mix = jnp.asarray(rng.normal(0, 0.5, (4, WIDTH, WIDTH)), jnp.float32)


def decode(tokens, start, cache):
    """Writes the tokens into the cache from `start` on, and predicts the one after them."""
    positions = start + jnp.arange(tokens.shape[0])
    x = embedding[tokens] + places[positions]
    cache = jax.lax.dynamic_update_slice(cache, jnp.stack([x @ key, x @ value]), (0, start, 0))
    scores = jnp.where(jnp.arange(CONTEXT) <= positions[:, None], x @ query @ cache[0].T / WIDTH**0.5, -jnp.inf)
    x = x + jax.nn.gelu(jax.nn.softmax(scores) @ cache[1] @ mix)
    return {"logits": (x @ embedding.T)[-1], "cache": cache}


def prefill(tokens):
    return decode(tokens, 0, jnp.zeros((2, CONTEXT, WIDTH)))


# 1. Export each entry point. The prompt may have any length that fits the cache.
prompt_spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("t", constraints=[f"t <= {CONTEXT}"]), np.int32)
step_specs = np.zeros(1, np.int32), np.int32(0), np.zeros((2, CONTEXT, WIDTH), np.float32)
for function, specs in ((prefill, [prompt_spec]), (decode, step_specs)):
    with open(f"{function.__name__}.jaxexport", "wb") as file:
        file.write(jax.export.export(jax.jit(function))(*specs).serialize())

# 2. Convert them together. Each file gives a signature its name, and the weights are stored once.
command = "jax2tflite convert prefill.jaxexport decode.jaxexport --backend direct -o lm.tflite"
subprocess.run(command.split(), check=True)


# 3. Generate.
def generate(prefill, decode, prompt, count):
    tokens, state = list(prompt), prefill(tokens=np.int32(prompt))
    for position in range(len(prompt), len(prompt) + count):
        tokens.append(int(state["logits"].argmax()))
        state = decode(tokens=np.int32(tokens[-1:]), start=np.array(position, np.int32), cache=state["cache"])
    return tokens


interpreter = Interpreter("lm.tflite")
on_device = generate(*map(interpreter.get_signature_runner, ("prefill", "decode")), prompt=[5, 81, 300], count=20)

assert on_device == generate(jax.jit(prefill), jax.jit(decode), prompt=[5, 81, 300], count=20)
print("tokens:", on_device)
