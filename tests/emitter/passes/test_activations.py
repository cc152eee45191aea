"""An activation is fused however it is written, and only where that is proved right at every float."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

from jax2tflite.emitter.ir import F32, Program, b, ops, walk, workspace
from jax2tflite.emitter.passes.fuse import equivalence, taylor
from jax2tflite.emitter.passes.fuse.activations import recognize_activations
from tests.support import check, convert, export

ROOT = float(np.sqrt(2 / np.pi))
TINY, EPS = float(np.finfo(F32).tiny), float(np.finfo(F32).eps)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: x * 0.5 * (1 + lax.erf(x / 2**0.5)), "GELU"),
        (lambda x: (x + x * lax.erf(x * 0.70710678)) / 2, "GELU"),
        (lambda x: 0.5 * x * (1 + jnp.tanh(ROOT * (x + 0.044715 * jnp.power(x, 3.0)))), "GELU"),
        (lambda x: 0.5 * x * (1 + jnp.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "GELU"),
        (lambda x: x * nn.sigmoid(2 * ROOT * (x + 0.044715 * x**3)), "GELU"),
        (lambda x: x * nn.relu6(x + 3) / 6, "HARD_SWISH"),
        (lambda x: x * jnp.clip(x / 6 + 0.5, 0, 1), "HARD_SWISH"),
        (lambda x: jnp.where(x <= -3, 0, jnp.where(x >= 3, x, x * (x + 3) / 6)), "HARD_SWISH"),
        (lambda x: (x + abs(x)) / 2, "RELU"),
        (lambda x: jnp.maximum(x, 0.2 * x), "LEAKY_RELU"),
        (lambda x: jnp.where(x > 0, x, jnp.expm1(x)), "ELU"),
        (lambda x: nn.elu(x, 30.0), "ELU"),
        (lambda x: jnp.where(x >= 0, 1 / (1 + jnp.exp(-x)), jnp.exp(x) / (1 + jnp.exp(x))), "LOGISTIC"),
    ],
)
def test_other_formulas_of_an_activation_are_fused(function, op):
    model = check(lambda x: function(x.astype(F32)), np.arange(-9, 10), backend="direct")
    assert op in model.ops
    assert not {"TANH", "EXP", "ABS", "SELECT_V2"} & set(model.ops)


def peak(x):
    return jnp.exp(-jnp.square(2000 * (x * x * x + x - 0.6427)))


@pytest.mark.parametrize(
    "activation", [nn.relu, nn.relu6, nn.gelu, nn.sigmoid, nn.hard_swish, nn.elu, nn.leaky_relu, nn.softplus]
)
def test_a_narrow_peak_beside_an_activation_stays(activation):
    check(lambda x: activation(x) + peak(x), np.float32([0.51, 1, 2]), tol=1e-3, backend="direct")


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: jnp.maximum(x, 1e-12), -1),
        (lambda x: jnp.maximum(x, TINY), -1),
        (lambda x: jnp.clip(x, 0, 65504), 1e5),
        (lambda x: jnp.where(x == 0.3, 0, nn.relu(x)), 0.3),
        (lambda x: jnp.where(x * x * x + x == 10, 0, nn.relu(x)), 2),
        (lambda x: jnp.where(x > 3e38, 0, nn.relu(x)) + 0 * jnp.minimum(x, 1), 3.1e38),
        (lambda x: nn.relu(x) + nn.relu(1e-3 - abs(x * x - 1234.5)), 35.135452),
        (lambda x: nn.relu(x) * 1.000002, 1),
        (lambda x: nn.relu((x + 4096) - 4096), 1e-5),
        (lambda x: 1 - jnp.clip(nn.sigmoid(x), TINY, 1 - EPS), 30),
        (lambda x: jnp.maximum(nn.sigmoid(x), TINY), -100),
        (lambda x: nn.softplus(x) + TINY, -100),
        (lambda x: nn.gelu(x) + 1e-7 * jnp.minimum(x, 0), -1e9),
    ],
)
def test_a_near_miss_is_not_taken_for_an_activation(function, x):
    x = np.float32([x])
    wanted = function(jnp.asarray(x))  # op by op, since XLA cancels the 4096
    np.testing.assert_allclose(convert(export(function, x))(x)[0], wanted, rtol=5e-7)


@pytest.mark.parametrize(
    ("formula", "is_fused"),
    [
        (lambda x: b.where(x < 0, 0, x), True),
        (lambda x: b.where(x > 0, x, 0), False),  # 0 at NaN
        (lambda x: (x + abs(x)) * 0.5, False),  # NaN at -inf
    ],
)
def test_a_formula_that_differs_at_nan_or_infinity_stays_where_those_can_arise(formula, is_fused):
    with workspace():
        x = ops.Input((3,), F32)
        y = recognize_activations(Program({"x": x}, {"y": formula(x)})).outputs["y"]
    assert isinstance(y, ops.Relu) == is_fused


def test_the_bounds_of_random_formulas_hold_between_the_ends_of_each_interval():
    random = np.random.default_rng(0)
    unary = [ops.Neg, ops.Abs, ops.Exp, ops.Log, ops.Tanh, ops.Square, ops.Relu6, lambda x: (x + 4096) - 4096]
    unary += [lambda x: ops.Gelu(x, approximate=False), ops.Logistic, ops.Elu, ops.HardSwish]
    binary = [ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Maximum, ops.Minimum, lambda p, q: b.where(p < q, p * 3, q + 1)]
    low = (random.normal(size=200) * 10.0 ** random.choice([-30, -3, 0, 0, 0, 1, 30], 200)).astype(F32)
    high = (low + abs(low) * 10.0 ** random.uniform(-5, -0.5, 200)).astype(F32)
    points = np.linspace(low, high, 9).astype(F32)
    argument = taylor.variable(low.astype(float), high.astype(float))
    offsets = (points - argument.terms[0]) / argument.terms[1]
    for _ in range(150):
        with workspace(), np.errstate(all="ignore"):
            values = [x := ops.Input(points.shape, F32), x * 1.7, x - 0.4]
            for _ in range(5):
                p, q = values[-1], random.choice(values)
                values.append(random.choice(unary)(p) if random.random() < 0.5 else random.choice(binary)(p, q))
            steps = walk(values[-1:], lambda each, x=x: each is x)
            model = equivalence._bound(steps, x, argument, rounds=True)
            arrays = {x: points}
            for node in steps:  # correctly rounded, which NumPy's float32 functions are not
                operands = {each: arrays[each].astype(float) for each in node.inputs if each.dtype == F32}
                exact = node.data if node.is_constant else node.evaluate(*((arrays | operands)[y] for y in node.inputs))
                arrays[node] = np.asarray(exact).astype(node.dtype)
            y = arrays[values[-1]].astype(float)
            cubic = sum(term * offsets**power for power, term in enumerate(model.terms[:4]))
            error = model.error + abs(model.terms[4:]).sum(0)
            assert not np.any(abs(y - cubic) > error * (1 + 1e-9) + 1e-15 * abs(y))
            assert np.all(np.isnan(model.low) | ((model.low <= y) & (y <= model.high)))
