"""From a published Keras model to a checked file. Run it in an empty folder, with the path of a photograph."""

import os
import sys

os.environ["KERAS_BACKEND"] = "jax"

import keras_hub
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import jax2tflite

photo = np.asarray(Image.open(sys.argv[1]).convert("RGB"))
network = keras_hub.models.ImageClassifier.from_preset("hf://timm/resnet18.a1_in1k")

images = np.asarray(network.preprocessor(photo[None]))
model = jax2tflite.convert(network, samples=images)
model.save("resnet.tflite")
print(model.report)

classify = Interpreter("resnet.tflite").get_signature_runner()
logits = classify(input_layer=images)["predictions"]
np.testing.assert_allclose(logits, network(images), atol=1e-3)
print("ImageNet class:", logits.argmax())
