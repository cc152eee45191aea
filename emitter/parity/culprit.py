"""Finds where a model leaves JAX, and tells a wrong op from rounding and from an ill-conditioned function."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import ml_dtypes
import numpy as np

from jax2tflite.emitter.frontend.artifact.runnable import NotRunnable, Place, dataflow
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array, dtypes
from jax2tflite.emitter.parity import wording
from jax2tflite.emitter.parity.cases import Case
from jax2tflite.emitter.parity.comparison import FLOAT32_TOLERANCE, Closeness, distance
from jax2tflite.emitter.parity.reference import Reference
from jax2tflite.emitter.parity.samples import as_port
from jax2tflite.emitter.parity.tracing import Tracer, sites_of
from jax2tflite.emitter.runtimes import RunFailed
from jax2tflite.schemas import Cause, Comparison, Culprit, Options, Step

_JUMP = 30
"""An op that multiplies the error by less than this only rounds."""
_NUDGES = 4
_NUDGES_PER_TOLERANCE = 500
"""In float32 a nudge is then about 16 units in the last place, as much as a few layers' rounding."""
_MOST_UNFUSED = 200
_FLIPPED = 0.5
"""A vector whose sign is the other one has at least this error."""
_UP_TO_SIGN = re.compile(r"syev|heev|gesdd|gesvd|eigh|svd", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Failure:
    entry: Entry
    case: Case
    comparison: Comparison
    """Of the output to explain."""
    got: Array


def diagnose(
    failure: Failure, reference: Reference, tracer: Tracer | None, options: Options, seconds: float
) -> Culprit:
    """Without a tracer the op stays unknown, though the cause may not."""
    search = _Search(failure, options, seconds)
    culprit = Culprit(cause="unknown", remedy="", output=failure.comparison.name)
    with contextlib.suppress(NotRunnable):
        if search.agrees_with(reference):
            culprit.cause = "expected_differs"
        else:
            with contextlib.suppress(RunFailed):
                culprit = (tracer and search.locate(tracer)) or culprit
            search.judge_whole(culprit, reference)
    culprit.remedy = wording.remedy(culprit, failure.comparison)
    return culprit


class _Search:
    def __init__(self, failure: Failure, options: Options, seconds: float) -> None:
        self.entry, self.inputs, self.got = failure.entry, failure.case.sample.inputs, failure.got
        self.name, self.options, self.seconds = failure.comparison.name, options, seconds
        self.want, self.judge = failure.case.want[self.name], Closeness.of(self.entry, options)
        self.error = distance(self.got, self.want)
        self.tolerance = self.judge.defaults[self.name]
        self.noise = self.tolerance / (1000 if self.tolerance == FLOAT32_TOLERANCE else 5)
        """The error that one op's rounding may make."""
        self.sites = sites_of(self.entry.program)
        self.operands: Mapping[Place, Sequence[Place]] = {}

    def agrees_with(self, reference: Reference) -> bool:
        """Whether the model gives what JAX does, so that it is the user's expected output that differs."""
        return self.judge(self.name, self.got, reference.outputs(self.inputs)[self.name]).passed

    def locate(self, tracer: Tracer) -> Culprit | None:
        self.operands, results = dataflow(self.entry.artifact, self.sites)
        result = results[[port.name for port in self.entry.outputs].index(self.name)]
        if result is None or result not in self.sites:
            return None
        errors = tracer.errors({x: self.operands[x] for x in self._ancestors(result, {})}) | {result: self.error}
        path, position = self._suspect(result, errors)
        fused = [place for place in self._ancestors(path[position], errors) if self._is_worth_tracing(place)]
        closer = tracer.closer(fused[-_MOST_UNFUSED:])
        if closer and closer.get(path[position], 0) > errors[path[position]] / _JUMP:
            errors = closer | errors
            return self._described(*self._suspect(result, errors), errors, is_exact=True)
        # The fault is not in the rules, but came with a pass or after it.
        return self._described(path, position, errors, is_exact=closer is not None and len(fused) == 1)

    def _is_worth_tracing(self, place: Place) -> bool:
        return place in self.sites and (self.sites[place][1].is_small or not self.sites[place][1].is_constant)

    def _ancestors(self, start: Place, stops: Mapping[Place, float]) -> list[Place]:
        """In order, `start` and what it depends on, short of the `stops`."""
        found = {start}
        for place in reversed(list(self.operands)):
            if place in found:
                found.update(x for x in self.operands[place] if x not in stops)
        return [place for place in self.operands if place in found]

    def _suspect(self, result: Place, errors: Mapping[Place, float]) -> tuple[list[Place], int]:
        """The path to the result through the worst operands, and where on it the error grows most.

        An error that leads nowhere, as in a branch that a mask discards, is not on that path.
        """
        worst: dict[Place, Place] = {}
        for place, operands in self.operands.items():
            if measured := [x if x in errors else worst[x] for x in operands if x in errors or x in worst]:
                worst[place] = max(measured, key=errors.__getitem__)
        path = [result]
        while path[-1] in worst:
            path.append(worst[path[-1]])
        path.reverse()
        along = [errors[place] for place in path]
        growth = [after / max(before, self.noise) for before, after in itertools.pairwise([0, *along])]
        if max(growth) >= _JUMP:
            return path, growth.index(max(growth))
        return path, next(i for i, error in enumerate(along) if error >= min(self.tolerance, along[-1]))

    def _described(self, path: list[Place], position: int, errors: Mapping[Place, float], is_exact: bool) -> Culprit:
        trace = [Step(op=self.sites[x][0].op, source=self.sites[x][0].source, error=errors[x]) for x in path]
        place, step = path[position], trace[position]
        error_in = trace[position - 1].error if position else 0.0
        computed = [x for x in self.operands[place] if x in self.sites and self.sites[x][1].known is None]
        reference = Reference(self.entry, self.seconds, [place, *computed])
        values = [x.astype(dtypes.in_model(x.dtype)) for x in reference.run(self.inputs)]
        nudged = (reference.run(inputs)[0].astype(values[0].dtype) for inputs in self._nudged())
        sensitivity = max((distance(x, values[0]) for x in nudged), default=None)
        # With nothing to nudge, a near tie shows as integers that differ after floats that nearly agree.
        is_tie = sensitivity is None and self.sites[place][1].is_discrete and 0 < error_in < self.tolerance

        cause: Cause = "wrong_op" if step.error >= _JUMP * max(error_in, self.noise) else "rounding"
        if _UP_TO_SIGN.search(step.op) and values[0].ndim > 1 and step.error > _FLIPPED:
            cause = "ambiguous"
        elif self.options.numerics == "fast" and _leaves_finite_numbers(*values):
            cause = "non_finite"
        elif is_tie or self._is_explained(sensitivity, step.error):
            cause = "ill_conditioned"
        return Culprit(
            cause=cause,
            remedy="",
            output=self.name,
            op=step.op,
            source=step.source,
            exact=is_exact,
            error_in=error_in,
            error_out=step.error,
            sensitivity=sensitivity,
            trace=trace,
            position=position,
        )

    def judge_whole(self, culprit: Culprit, reference: Reference) -> None:
        """What the output alone says, where no op is to blame."""
        is_blamed = culprit.cause == "wrong_op" and culprit.exact
        if not is_blamed and any(map(_UP_TO_SIGN.search, self.entry.ops)) and self._differs_in_sign_only():
            culprit.cause = "ambiguous"
        if culprit.cause not in ("unknown", "rounding"):
            return
        nudged = (reference.outputs(inputs)[self.name] for inputs in self._nudged())
        sensitivity = max((distance(x, self.want) for x in nudged), default=None)
        if culprit.op is None:
            culprit.sensitivity, culprit.error_out = sensitivity, self.error
        is_finite = all(np.isfinite(x).all() for x in (self.want, *self.inputs.values()))
        if self.options.numerics == "fast" and not is_finite:
            culprit.cause = "non_finite"
        elif self._is_explained(sensitivity, self.error):
            culprit.cause, culprit.sensitivity = "ill_conditioned", sensitivity

    def _is_explained(self, sensitivity: float | None, error: float) -> bool:
        """A nudge moves any function by more than its rounding, so an error as small as that does not count."""
        return sensitivity is not None and sensitivity >= error / 4 and error > self.tolerance / 10

    def _differs_in_sign_only(self) -> bool:
        return self.error > _FLIPPED and distance(abs(self.got), abs(self.want)) < _JUMP * self.tolerance

    def _nudged(self) -> Iterator[dict[str, Array]]:
        """The inputs, with each float moved by about as much as rounding would move it."""
        random = np.random.default_rng(0)
        ports = [port for port in self.entry.inputs if port.dtype.kind in "fc"]
        for _ in range(_NUDGES if ports else 0):
            inputs = dict(self.inputs)
            for port in ports:
                step = max(self.tolerance / _NUDGES_PER_TOLERANCE, float(ml_dtypes.finfo(port.leaf.dtype).eps))
                x = inputs[port.name]
                inputs[port.name] = as_port(x * (1 + step * random.uniform(-1, 1, x.shape)), port)
            yield inputs


def _leaves_finite_numbers(result: Array, *operands: Array) -> bool:
    """An operand of -inf does not count: that is a mask, which every mode follows."""
    return not np.isfinite(result).all() or not all((np.isfinite(x) | (x == -np.inf)).all() for x in operands)
