"""From a Flax model and its checkpoint to an app. Run it in an empty folder."""

import subprocess

import flax.linen as nn
import jax
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, image):
        x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(8, (3, 3))(image)))
        return {"probabilities": nn.softmax(nn.Dense(10)(x.mean((1, 2))))}


def apply(variables, image):
    return Classifier().apply(variables, image)


variables = Classifier().init(jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))

# 1. Export the function, and save the weights by their paths.
images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 32, 32, 3"), np.float32)
with open("classifier.jaxexport", "wb") as file:
    file.write(jax.export.export(jax.jit(apply))(variables, images).serialize())
save_file({path: np.asarray(x) for path, x in flatten_dict(variables, sep="/").items()}, "weights.safetensors")

# 2. Convert. The weights become constants, and `image` is the only input left.
command = "jax2tflite convert classifier.jaxexport --weights weights.safetensors --backend direct -o classifier.tflite"
subprocess.run(command.split(), check=True)

# 3. In the app.
classify = Interpreter("classifier.tflite").get_signature_runner()
photos = np.random.default_rng(0).random((4, 32, 32, 3), np.float32)
probabilities = classify(image=photos)["probabilities"]

np.testing.assert_allclose(probabilities, apply(variables, photos)["probabilities"], rtol=1e-4)
print("classes:", probabilities.argmax(1))
