"""A keyword spotter with random weights, as an int8 model that keeps its state. Run it in an empty folder."""

import subprocess
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from ai_edge_litert.interpreter import Interpreter

rng = np.random.default_rng(0)
filters, recurrent, head = (
    np.float32(rng.normal(0, rows**-0.5, (rows, n))) for rows, n in ((160, 32), (64, 32), (32, 4))
)


@partial(jax.jit, donate_argnames="state")
def spot(frame, state):
    window = jnp.concatenate([state["window"], frame[:, None]], 1)
    features = jax.nn.relu(window.reshape(1, -1) @ filters)
    hidden = jnp.tanh(jnp.concatenate([features, state["hidden"]], 1) @ recurrent)
    return {"scores": hidden @ head, "state": {"window": window[:, 1:], "hidden": hidden}}


frames = np.float32(rng.normal(size=(100, 1, 40)))
state = {"window": jnp.zeros((1, 3, 40)), "hidden": jnp.zeros((1, 32))}
Path("spotter.jaxexport").write_bytes(jax.export.export(spot)(frames[0], state).serialize())
np.savez("samples.npz", frame=frames)

options = "--state internal --quantize int8 --samples samples.npz"
subprocess.run(f"jax2tflite convert spotter.jaxexport -o spotter.tflite {options}".split(), check=True)

interpreter = Interpreter("spotter.tflite")
step = interpreter.get_signature_runner("serving_default")
scores = [step(frame=frame)["scores"] for frame in frames]
interpreter.get_signature_runner("reset")()
np.testing.assert_array_equal(step(frame=frames[0])["scores"], scores[0])

for frame, got in zip(frames, scores):
    result = spot(frame, state)
    state = result["state"]
    np.testing.assert_allclose(got, result["scores"], atol=0.1)
print("steps:", len(scores))
