"""Separates the differences that ill-conditioning in JAX itself explains from real errors."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.parity import comparison
from jax2tflite.emitter.parity.ambiguity import ambiguity
from jax2tflite.emitter.parity.cases import Case, Cases
from jax2tflite.emitter.parity.reference import PERTURBATIONS, IterationLimit, NotRunnable
from jax2tflite.emitter.parity.samples import Sample
from jax2tflite.emitter.parity.tracing import Replay
from jax2tflite.schemas import Comparison

_MARGIN = 8
"""An error of up to this many times the effect of perturbing JAX counts as rounding."""
_TIE_RATIO = 30
"""At a rounding tie, the model is at least this many times closer to a perturbed result than to the reference."""
_FEW = 0.01
_COSTLY, _KEPT_BYTES = 1 << 26, 1 << 28
"""With more elements of work than the first, perturbed runs end as soon as they explain a difference."""
_VANISHED = 1e-3
"""Multiplied by `rtol`, this is a few ulps."""
_DISCONTINUOUS = ("floor", "ceil", "round_nearest_even", "round_nearest_afz", "sign", "remainder", "reduce_precision")

Masks = dict[str, Array]


@dataclasses.dataclass(frozen=True)
class Review:
    """The findings on the elements that are outside the tolerance, in one run of the model."""

    excused: Masks
    """By output, the elements that do not count towards the verdict."""
    is_tie: bool = False
    """JAX gives the model's result if it rounds slightly differently."""
    is_ill_conditioned: bool = False
    """In every such element, perturbing JAX changes the result about as much as the model's error."""
    proves_little: bool = False
    """Most of an output is ill-conditioned in JAX."""


class Conditioning:
    """Tests for ill-conditioning by rerunning JAX with intermediates perturbed by up to 16 ulps."""

    def __init__(self, cases: Cases, seconds: float) -> None:
        self._cases, self._reference, self._seconds = cases, cases.reference, seconds
        self._runs: dict[int, tuple[Case, list[Masks]]] = {}
        """The perturbed results of recent cases, by identity. Each runtime would otherwise repeat them."""

    def review(self, case: Case, got: Mapping[str, Array], wrong: Sequence[Comparison], finite_only: bool) -> Review:
        origin = case.sample.origin
        outside = {x.name: comparison.outside(got[x.name], case.want[x.name], x, finite_only) for x in wrong}
        errors = {name: comparison.errors(got[name], case.want[name]) for name in outside}
        excused = {x.name: outside[x.name] & (errors[x.name] <= self._vanished(case, x)) for x in wrong}
        for name, mask in self._spread(case, got, wrong).items():
            excused[name] |= outside[name] & mask
        outside = {name: mask & ~excused[name] for name, mask in outside.items()}
        if not any(mask.any() for mask in outside.values()) or not case.sample.expected.keys().isdisjoint(outside):
            return Review(excused)

        def explains(others: Sequence[Masks]) -> bool:
            """Further runs could only find more elements ill-conditioned, and these few are all excused already."""
            masks = ((outside[x.name], self._ill_conditioned(x, errors[x.name], case, others)) for x in wrong)
            return all(mask.mean() <= _FEW and is_ill[mask].all() for mask, is_ill in masks)

        try:
            may_stop = origin != "user" and self._reference.work(case.sample.sizes) > _COSTLY
            others = self._others(case, explains if may_stop else lambda _: False)
        except IterationLimit:  # the loop's termination depends on rounding
            return Review({name: mask | excused[name] for name, mask in outside.items()}, False, True, True)
        except NotRunnable:
            return Review(excused)

        ill_conditioned = {x.name: self._ill_conditioned(x, errors[x.name], case, others) for x in wrong}
        is_ill_conditioned = all(ill_conditioned[name][mask].all() for name, mask in outside.items())
        moved = {x.name: float(np.mean(self._ill_conditioned(x, np.inf, case, others))) for x in wrong}
        if origin != "probe" and all(self._is_tie(x, got[x.name], outside[x.name], case, others) for x in wrong):
            return Review(outside, is_tie=True)
        are_few = all(ill_conditioned[name][mask].sum() <= _FEW * mask.size for name, mask in outside.items())
        if origin == "probe" or (origin == "generated" and are_few):
            excused = {name: excused[name] | (mask & ill_conditioned[name]) for name, mask in outside.items()}
        return Review(excused, False, is_ill_conditioned, max(moved.values()) > 1 / 2)

    def out_of_range(self, case: Case, keeps_nan: bool) -> str | None:
        with contextlib.suppress(NotRunnable):
            return self._reference.out_of_range(case.sample, keeps_nan)
        return None

    def ambiguity(self, case: Case, got: Mapping[str, Array], wrong: Sequence[Comparison]) -> str | None:
        """On finite inputs, NaN in one element is no excuse for a wrong number in another."""
        is_finite = case.is_finite
        if not is_finite and all(np.isfinite(x).all() for x in case.sample.inputs.values()):
            excused = self.review(case, got, wrong, finite_only=True).excused
            outside = {x.name: comparison.outside(got[x.name], case.want[x.name], x, True) for x in wrong}
            is_finite = any((mask & np.isfinite(got[name]) & ~excused[name]).any() for name, mask in outside.items())
        replay = Replay(self._cases.entry, case.sample, self._seconds)
        return ambiguity(replay, [x.name for x in wrong], is_degenerate=case.sample.scale == 1, is_finite=is_finite)

    def may_not_terminate(self, case: Case) -> bool:
        """Whether a loop that terminates in JAX keeps running when JAX is perturbed."""
        try:
            self._others(case)
        except NotRunnable as reason:
            return isinstance(reason, IterationLimit)
        return False

    def tie_in(self, sample: Sample) -> str | None:
        """The first discontinuous op whose result changes when JAX is perturbed, and its source line."""
        replay = Replay(self._cases.entry, sample, self._seconds)
        sites = {x: replay.sites[x] for x in replay.dataflow.operands if x in replay.sites}
        places = [place for place, (site, x) in sites.items() if is_discontinuous(site.op, x.is_discrete)]
        with contextlib.suppress(NotRunnable):
            tapped = replay.tapped(places := next(replay.batches(places), []))
            first, *others = (tapped.perturbed(sample, draw) for draw in (0, *PERTURBATIONS[:2]))
            for i, place in enumerate(places):
                if any(comparison.distance(each[i], first[i]) > comparison.FLOAT32_TOLERANCE for each in others):
                    return f"{sites[place][0].op}, {sites[place][0].source}"
        return None

    def _others(self, case: Case, suffice: Callable[[Sequence[Masks]], bool] = lambda _: False) -> list[Masks]:
        """JAX's results without fusion, and then with each perturbation until they `suffice`."""
        runs = self._runs.pop(id(case), (case, []))[1]
        while sum(x.nbytes for _, kept in self._runs.values() for run in kept for x in run.values()) > _KEPT_BYTES:
            self._runs.popitem()
        self._runs[id(case)] = case, runs
        for draw in (0, *PERTURBATIONS)[len(runs) :]:
            if len(runs) > 1 and suffice(runs):
                break
            runs.append(self._reference.named(self._reference.perturbed(case.sample, draw)))
        return runs

    def _spread(self, case: Case, got: Mapping[str, Array], wrong: Sequence[Comparison]) -> Masks:
        """The elements that NaN may reach through the zero taps of a convolution or a resize."""
        if case.is_finite or {"convolution", "dynamic_conv", "dot_general"}.isdisjoint(self._cases.entry.ops):
            return {}
        try:
            spread = self._reference.named(self._reference.run(case.sample, "spread").results)
        except NotRunnable:
            return {}
        reached = {x.name: comparison.outside(spread[x.name], case.want[x.name], x, False) for x in wrong}
        return {name: mask & (np.isnan(got[name]) | ~np.isnan(spread[name])) for name, mask in reached.items()}

    def _vanished(self, case: Case, output: Comparison) -> float:
        """An error floor for probes that drive an output near 0, where kernels have only absolute accuracy."""
        if case.sample.origin != "probe":
            return -1
        floor = _VANISHED * output.rtol * comparison.typical_size(self._cases.ordinary[0].want[output.name])
        has_vanished = comparison.typical_size(case.want[output.name]) < floor
        # JAX rounds float16 to its denormals after each op, where the model keeps float32.
        underflow = np.finfo(np.float16).tiny if output.dtype == "float16" else 0
        return max(floor * (case.sample.scale if has_vanished else min(1, case.sample.scale)), float(underflow))

    def _ill_conditioned(self, output: Comparison, error: Array | float, case: Case, others: Sequence[Masks]) -> Array:
        want = case.want[output.name]
        spread = np.max([comparison.errors(each[output.name], want) for each in others], axis=0)
        return np.asarray((spread > comparison.allowed(want, output)) | (error <= _MARGIN * spread))

    def _is_tie(self, output: Comparison, got: Array, outside: Array, case: Case, others: Sequence[Masks]) -> bool:
        """Whether the differing elements all match JAX without `jit`, or each matches some perturbed run."""
        want = case.want[output.name]
        distances = [comparison.errors(got, each[output.name]) for each in others]
        errors = np.minimum(comparison.errors(got, want), comparison.HUGE)
        is_near = [(x <= comparison.allowed(want, output)) & (_TIE_RATIO * x <= errors) for x in distances]
        is_op_by_op = (distances[0] <= comparison.allowed(want, output))[outside].all() and output.rtol > 0
        return bool(is_op_by_op or np.any(is_near, axis=0)[outside].all()) and output.max_abs_error is not None


def is_discontinuous(op: str, is_discrete: bool) -> bool:
    return is_discrete or op in _DISCONTINUOUS
