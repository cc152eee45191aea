"""Training on the device: the weights and the optimizer's state go in and come out. Run it in an empty folder."""

import subprocess

import jax
import jax.numpy as jnp
import numpy as np
from ai_edge_litert.interpreter import Interpreter


def predict(params, x):
    return {"y": jnp.tanh(x @ params["hidden"]) @ params["output"]}


def train(params, velocity, x, y):
    loss, gradient = jax.value_and_grad(lambda p: jnp.mean((predict(p, x)["y"] - y) ** 2))(params)
    velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, gradient)
    # Results are named by their paths, so these come out under the names that they went in with.
    return {"params": jax.tree.map(lambda p, v: p - 0.05 * v, params, velocity), "velocity": velocity, "loss": loss}


rng = np.random.default_rng(0)
params = {"hidden": rng.normal(0, 0.5, (4, 16)).astype("f"), "output": rng.normal(0, 0.5, (16, 1)).astype("f")}
velocity = jax.tree.map(np.zeros_like, params)
x = rng.normal(size=(32, 4)).astype("f")
y = np.sin(x.sum(1, keepdims=True))

# 1. Export one step of training, and the prediction.
for function, args in ((train, (params, velocity, x, y)), (predict, (params, x))):
    with open(f"{function.__name__}.jaxexport", "wb") as file:
        file.write(jax.export.export(jax.jit(function))(*args).serialize())

# 2. Convert them together.
command = "jax2tflite convert train.jaxexport predict.jaxexport --backend direct -o net.tflite"
subprocess.run(command.split(), check=True)

# 3. Train, feeding each step's results to the next.
step = Interpreter("net.tflite").get_signature_runner("train")
state = {
    f"{tree}_{name}": leaves[name] for tree, leaves in (("params", params), ("velocity", velocity)) for name in leaves
}
losses = []
for _ in range(50):
    state = step(**state, x=x, y=y)
    losses.append(float(state.pop("loss")))

for loss in losses:
    in_jax = jax.jit(train)(params, velocity, x, y)
    params, velocity = in_jax["params"], in_jax["velocity"]
    np.testing.assert_allclose(loss, in_jax["loss"], rtol=1e-3)
print(f"loss: {losses[0]:.3f} to {losses[-1]:.3f}")
