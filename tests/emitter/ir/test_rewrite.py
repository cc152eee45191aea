import numpy as np
import pytest

from jax2tflite.emitter.ir import F32, Program, Rules, Value, b, constant, fusion, ops, rule
from jax2tflite.emitter.ir.rewrite import RuleLoop
from jax2tflite.emitter.passes.fuse import layers, patterns


def program(x, *outputs):
    return Program({"x": x}, {f"y{i}": y for i, y in enumerate(outputs)})


def names(rewritten):
    return [x.name for x in rewritten.values if x.inputs]


@fusion
def root_of_a_square(node: ops.Sqrt) -> Value | None:
    match node:
        case ops.Sqrt(ops.Mul(x, y)) if x is y:
            return abs(x)


@rule
def halve(node: ops.Sin) -> Value:
    return b.sin(node.x * 0.5)


def test_a_fusion_applies_if_what_it_absorbs_has_no_other_user():
    x = ops.Input((3,), F32)
    shared = b.exp(x)  # the replacement reads it too, so its other user does not matter
    assert names(Rules(root_of_a_square)(program(x, b.sqrt(shared * shared), shared))) == ["exp", "abs"]


def test_a_fusion_skips_a_value_with_another_user():
    x = ops.Input((3,), F32)
    assert names(Rules(root_of_a_square)(program(x, b.sqrt(x * x), b.exp(x * x)))) == ["mul", "sqrt", "exp"]


def test_a_fusion_applies_where_its_result_exists_already():
    x = ops.Input((3,), F32)
    assert names(Rules(root_of_a_square)(program(x, abs(x), b.sqrt(x * x)))) == ["abs"]


def test_rules_apply_to_their_own_results():
    x = ops.Input((2, 3), F32)
    layer = ops.Dense(x, constant(np.ones((4, 3), F32)), constant(np.zeros(4, F32)))
    (fused,) = Rules(layers.bias, layers.activation)(program(x, ops.Relu(layer + 1 - 3))).outputs.values()
    assert (fused.name, fused.activation, fused.bias.data.tolist()) == ("dense", ops.Relu, [-2] * 4)


def test_rules_that_apply_once_skip_their_own_results():
    x = ops.Input((3,), F32)
    assert names(Rules(halve, once=True)(program(x, b.sin(x)))) == ["mul", "sin"]


@rule
def to_cosine(node: ops.Sin) -> Value:
    return b.cos(node.x)


@rule
def to_sine(node: ops.Cos) -> Value:
    return b.sin(node.x)


@pytest.mark.parametrize("looping", [[halve], [to_cosine, to_sine]])
def test_rules_that_never_settle_are_named(looping):
    x = ops.Input((3,), F32)
    with pytest.raises(RuleLoop) as raised:
        Rules(root_of_a_square, *looping)(program(x, b.sin(b.sqrt(x * x))))
    named = str(raised.value).partition(": ")[2].split(", ")
    assert sorted(named) == [each.name for each in looping]


def test_no_pattern_matches_an_activated_op_as_bare_arithmetic():
    x = ops.Input((3,), F32)
    fused = Rules(layers.activation)(program(x, ops.Relu6(x * x)))
    assert Rules(patterns)(fused).outputs["y0"] is ops.Activated(x, x, ops.Mul, ops.Relu6)
