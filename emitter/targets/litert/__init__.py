"""A CPU, under a current LiteRT."""

import dataclasses

from jax2tflite.emitter.targets import Target, portable

TARGET = dataclasses.replace(portable.TARGET, scales_each_row=True, has_old_runtime=False, amend=Target.amend)
