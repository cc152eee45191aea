"""A CPU, under a current LiteRT."""

import dataclasses

from jax2tflite.emitter.targets import portable

TARGET = dataclasses.replace(portable.TARGET, scales_each_row=True, has_old_runtime=False, patches=portable.FOR_INT16)
