from jax2tflite.emitter.backends import direct
from jax2tflite.emitter.backends.tensorflow.ops import TF_OPS
from jax2tflite.emitter.ir import ops
from jax2tflite.emitter.tflite.kernels import BUILTIN_NAMES, KERNELS


def test_each_kernel_is_a_builtin_declared_once():
    names = [kernel.name for kernel in KERNELS]
    assert len(set(names)) == len(names) and set(names) <= set(BUILTIN_NAMES.values())


def test_the_back_ends_have_rows_for_just_the_kernels():
    chosen = {kernel.name for kernel in KERNELS if kernel.op and not issubclass(kernel.op, ops.Control)}
    assert set(TF_OPS) == chosen >= set(direct.OPERANDS)
