from jax2tflite.emitter.backends import direct
from jax2tflite.emitter.backends.tensorflow.ops import TF_OPS
from jax2tflite.emitter.ir import KeepsNan, ops
from jax2tflite.emitter.passes.legalize import guards
from jax2tflite.emitter.tflite.kernels import BUILTIN_NAMES, KERNELS


def test_each_kernel_is_a_builtin_declared_once():
    names = [kernel.name for kernel in KERNELS]
    assert len(set(names)) == len(names) and set(names) <= set(BUILTIN_NAMES.values())


def test_the_back_ends_have_rows_for_just_the_kernels():
    built_apart = ops.Control | ops.FakeQuantize
    chosen = {kernel.name for kernel in KERNELS if kernel.op and not issubclass(kernel.op, built_apart)}
    assert set(TF_OPS) == chosen >= set(direct.OPERANDS)


def test_each_kernel_that_may_lose_nan_has_a_guard():
    without_float_results = ops.Control | ops.ShapeOf | ops.Iota | ops.TopK | ops.AnyTrue | ops.AllTrue
    losing = [x.op for x in KERNELS if x.op and x.op.keeps_nan < KeepsNan.ALWAYS]
    unguarded = [op for op in losing if not any(issubclass(op, rule.ops) for rule in guards.RULES)]
    assert [op for op in unguarded if not issubclass(op, without_float_results)] == []
