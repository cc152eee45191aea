"""The rules that build each StableHLO op from the graph's ops, a file for each family. Importing it registers them."""

import importlib
import pkgutil

from jax2tflite.emitter.lowering.refusals import why_not

for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)
