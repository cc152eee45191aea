"""Runs a program op by op, with or without perturbed rounding. An element that then changes is ill-conditioned.

Only the results of ops that round are perturbed. Inputs stay exact, and so do their zeros and ties.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal, Primitive

from tools.fuzz import primitives
from tools.fuzz.primitives import ADDITIONS, FUNCTIONS
from tools.fuzz.programs import Array, Program

_SUMS = {"reduce_sum", "cumsum", "reduce_window_sum", "dot_general", "conv_general_dilated", "scatter-add"}
_PRODUCTS = primitives.PRODUCTS | {"reduce_prod", "cumprod", "scatter-mul"}
_ARITHMETIC = ADDITIONS | _SUMS | _PRODUCTS | {"fft"}
_ROUNDING = _ARITHMETIC | FUNCTIONS
_EPSILON = float(np.finfo(np.float32).eps)


class Evaluation:
    def __init__(self, program: Program, call: Sequence[Array], ulps: float = 0, seed: int = 0) -> None:
        self._ulps, self._rng = ulps, np.random.default_rng(seed)
        self.is_finite = True
        """Whether every intermediate value was finite."""
        self.overflows = False
        """Whether a sum or a product of finite numbers was not finite."""
        self.is_defined = True
        """False if NaN or infinity entered a Fourier transform, whose algorithm decides where they spread."""
        with np.errstate(all="ignore"):
            self.results = self._run(program.jaxpr(call), call)

    def _run(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Array]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *arguments], strict=True))

        def read(atoms: Any) -> list[Array]:
            return [np.asarray(x.val if isinstance(x, Literal) else values[x], x.aval.dtype) for x in atoms]

        for equation in jaxpr.eqns:
            operands = read(equation.invars)
            results = self._apply(equation.primitive, operands, equation.params)
            values.update(zip(equation.outvars, results, strict=True))
            if self.is_finite:
                floats = (x for x in (*operands, *read(equation.outvars)) if x.dtype.kind in "fc")
                self.is_finite = all(np.isfinite(x).all() for x in floats)
        return read(jaxpr.outvars)

    def _apply(self, primitive: Primitive, operands: list[Array], parameters: Mapping[str, Any]) -> Sequence[Any]:
        match primitive.name:
            case "cond":
                return self._run(parameters["branches"][int(operands[0])], operands[1:])
            case "while":
                return self._while(operands, **parameters)
            case "scan":
                return self._scan(operands, **parameters)
        if called := parameters.get("jaxpr") or parameters.get("call_jaxpr"):
            return self._run(called, operands)
        result = primitives.apply(primitive, operands, parameters)
        if primitive.multiple_results:
            return result
        name, result = primitive.name, np.asarray(result)
        if name in _ARITHMETIC and result.dtype.kind in "fc" and not np.isfinite(result).all():
            self.is_defined &= name != "fft"
            self.overflows |= _overflows(primitive, operands, parameters)
        if self._ulps and name in _ROUNDING and result.dtype.kind in "fc":
            result = self._rerounded(result, _error_scale(primitive, operands, parameters, result), name)
        elif self._ulps and name in ("eq", "ne") and operands[0].dtype.kind == "f":
            # Noise separates equal numbers, but hardly ever makes two numbers equal.
            is_near = (operands[0] != operands[1]) & np.isclose(operands[0], operands[1], rtol=64 * _EPSILON, atol=0)
            result = result ^ (is_near & self._coins(result))
        if self._ulps and result.dtype.kind == "f":  # `copysign` and `top_k` see the sign of a NaN
            result = np.where(np.isnan(result) & self._coins(result), -result, result)
        return [result]

    def _while(
        self, operands: list[Array], cond_nconsts: int, cond_jaxpr: Any, body_nconsts: int, body_jaxpr: Any
    ) -> list[Array]:
        fixed = cond_nconsts + body_nconsts
        state = operands[fixed:]
        # Under `vmap` there is a condition for each row.
        while (goes_on := self._run(cond_jaxpr, operands[:cond_nconsts] + state)[0]).any():
            after = self._run(body_jaxpr, operands[cond_nconsts:fixed] + state)
            state = [np.where(goes_on.T, new.T, old.T).T for new, old in zip(after, state)]
        return state

    def _scan(self, operands: list[Array], jaxpr: Any, length: int, reverse: bool, ft_in: Any, **_: Any) -> list[Array]:
        fixed, state, sequences = map(list, ft_in.update(operands).unpack())
        stacks = [np.zeros((length, *x.shape), x.dtype) for x in jaxpr.out_avals[len(state) :]]
        for step in range(length)[:: -1 if reverse else 1]:
            results = self._run(jaxpr, fixed + state + [x[step] for x in sequences])
            state = results[: len(state)]
            for stack, row in zip(stacks, results[len(state) :]):
                stack[step] = row
        return state + stacks

    def _coins(self, like: Array) -> Array:
        return np.asarray(self._rng.random(like.shape) < 0.5)

    def _rerounded(self, result: Array, scale: Array, name: str) -> Array:
        noise, reach = self._rng.uniform(-1, 1, (2, *result.shape)), scale * np.float64(self._ulps * _EPSILON)
        error = (noise[0] + 1j * noise[1] if result.dtype.kind == "c" else noise[0]) * reach
        moved = np.where(np.isfinite(error) & (error != 0), result + error, result)
        if name == "pow":  # its kernel alone keeps denormals
            moved = np.where((result == 0) & (noise[1] > 0.5), 1e-40, moved)
        # Terms may cancel exactly. The sign of a sum that is zero depends on what it starts from.
        cancels = (abs(result) <= reach) & np.isfinite(reach) & self._coins(result)
        zero = np.copysign(0, noise[1]) if name in _SUMS or name == "fft" else np.where(result == 0, result, 0)
        return np.where(cancels, zero, moved).astype(result.dtype)


def _overflows(op: Primitive, operands: list[Array], parameters: Mapping[str, Any]) -> bool:
    is_reciprocal = op.name == "integer_pow" and parameters["y"] < 0
    tame = [np.where(np.isfinite(x), x, np.zeros_like(x)) for x in operands]
    return not (is_reciprocal or np.isfinite(primitives.apply(op, tame, parameters)).all())


def _error_scale(op: Primitive, operands: list[Array], parameters: Mapping[str, Any], result: Array) -> Array:
    """What the op's rounding error is in proportion to."""
    if op.name in ADDITIONS:
        return np.where(result == 0, 0, np.maximum(abs(operands[0]), abs(operands[1])))
    if op.name in _SUMS:
        return np.asarray(primitives.apply(op, [abs(x) if x.dtype.kind == "f" else x for x in operands], parameters))
    if op.name in ("sin", "cos"):
        return np.minimum(abs(operands[0]), 1)
    if op.name == "erfc":  # as part of a GELU, whose kernel computes 1 + erf
        return np.ones_like(result)
    return abs(result).max(-1, keepdims=True, initial=0) if op.name == "fft" else abs(result)
