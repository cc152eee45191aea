"""Compiles and runs MLIR bytecode on XLA's CPU back end."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import compiler
from jax._src.interpreters.mlir import refine_polymorphic_shapes
from jax._src.lax import linalg
from jax._src.lib import xla_client

from jax2tflite.emitter.ir import Array

__all__ = ["compiled", "on_device", "refine_polymorphic_shapes", "run"]


def compiled(
    code: bytes, quickly: bool, needs_lapack: bool = False, fusing: bool = True, saving_memory: bool = False
) -> Any:
    device = jax.devices("cpu")[0]
    if needs_lapack:  # it imports SciPy, which takes as long as a small conversion
        linalg.initialize_lapack()
    options = compiler.get_compile_options(num_replicas=1, num_partitions=1)
    settings: list[tuple[str, Any]] = [] if fusing else [("xla_disable_hlo_passes", "fusion")]
    if saving_memory:  # the default schedule widens all the weights first
        settings.append(("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"))
    if quickly:
        options.executable_build_options.debug_options.xla_backend_optimization_level = 0
    options.env_option_overrides = [*settings, ("xla_cpu_parallel_codegen_split_count", 1)]
    return device.client.compile_and_load(code, xla_client.DeviceList((device,)), options)


def on_device(arrays: Sequence[Array]) -> list[Any]:
    with jax.enable_x64(True):
        return list(jax.device_put(list(arrays), jax.devices("cpu")[0]))


def run(executable: Any, arguments: list[Any]) -> list[Array]:
    with jax.enable_x64(True):
        results = executable.execute_sharded(arguments).disassemble_into_single_device_arrays()
        return [np.asarray(x.block_until_ready()) for (x,) in results]
