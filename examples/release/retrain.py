"""Stands in for a week of training: changes each weight in weights.safetensors by about 0.1%."""

import numpy as np
from safetensors.numpy import load_file, save_file

random, weights = np.random.default_rng(0), load_file("weights.safetensors")
changed = {name: x * (1 + 1e-3 * random.standard_normal(x.shape, np.float32)) for name, x in weights.items()}
save_file(changed, "weights.safetensors")
