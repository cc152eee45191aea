"""The check of a model that keeps its state in variables: it is called as an app calls it, reset, and called again.

The other checks need to set the state and to see it, so they run on its twin, which takes and gives the state.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry, variables_of
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.parity import messages, sizes, state
from jax2tflite.emitter.parity.cases import Case, Cases
from jax2tflite.emitter.parity.comparison import Closeness, Judge
from jax2tflite.emitter.parity.fidelity import Fidelity, shortfall
from jax2tflite.emitter.parity.reference import NotRunnable
from jax2tflite.emitter.parity.state import Arrays, Run
from jax2tflite.emitter.runtimes import RunFailed, Runtime, StatefulRuntime
from jax2tflite.schemas import Check, Comparison, Culprit, Options

_MOST_CALLS, _CALLS_IN_A_ROW, _STREAMED_ELEMENTS = 32, 4, 1 << 29
_DRIFTS = "rounding builds up in the state, so it is compared with the model whose state is an input"

_Calls = Sequence[tuple[Entry, Arrays]]


class VariablesTrial:
    """The signatures take turns, so that each continues from the state that the others left."""

    def __init__(
        self, signatures: Sequence[Cases], options: Options, delivered: Mapping[str, StatefulRuntime], has_twin: bool
    ) -> None:
        """`delivered` runs the model, for each runtime. With `has_twin`, the runtimes run it with external state."""
        self._signatures = {x.entry.name: x for x in signatures}
        self._options, self._delivered, self._has_twin = options, delivered, has_twin
        self._variables = variables_of([x.entry for x in signatures])
        self.checks: list[Check] = []

    def run(self, runtime: Runtime, *, probing: bool) -> None:
        if not (wanted := self._wanted):
            return
        model, calls = self._delivered[runtime.name], self._calls
        opening = calls[: state.STEPS * len(self._signatures)]
        calls = opening if runtime.most_samples else calls
        checks = {name: self._new_check(cases, runtime, len(calls)) for name, cases in self._signatures.items()}
        self.checks += checks.values()
        try:
            got = [model.run(entry.external, inputs) for entry, inputs in calls]
            model.reset()
            got += [model.run(entry.external, inputs) for entry, inputs in opening]
            twin = functools.cache(lambda: self._played(calls, runtime.run))
            for name, check in checks.items():
                own = [(i, x) for i, x in enumerate(got) if calls[i % len(calls)][0].name == name]
                before, after = ([pair for pair in own if (pair[0] >= len(calls)) == late] for late in (False, True))
                check.outputs = self._compared(name, before, wanted, runtime)
                if self._has_twin and not all(x.passed for x in check.outputs):
                    same = self._compared(name, before, twin(), runtime)
                    if all(x.passed for x in same):
                        check.outputs, check.detail = same, _DRIFTS
                self._conclude(check, [(x, got[i - len(calls)]) for i, x in after])
        except RunFailed as reason:
            for check in checks.values():
                check.status, check.detail = reason.status, f"the model {reason}"

    def worst_failure(self, _: Sequence[Runtime]) -> tuple[Check, Case, Culprit | None] | None:
        check = next((x for x in self.checks if x.failed and x.decisive), None)
        return (check, self._signatures[check.signature].ordinary[0], None) if check else None

    @functools.cached_property
    def _calls(self) -> _Calls:
        streams = [state.from_start(x.entry, x.given) for x in self._signatures.values()]
        work = sum(
            x.reference.work(sizes.of_inputs(x.entry, y.inputs[0])) for x, y in zip(self._signatures.values(), streams)
        )
        length = min(max(_STREAMED_ELEMENTS // (1 + work), state.STEPS), _MOST_CALLS)
        turns = (range(first, min(first + _CALLS_IN_A_ROW, length)) for first in range(0, length, _CALLS_IN_A_ROW))
        return [(stream.entry, stream.given(step)) for turn in turns for stream in streams for step in turn]

    @functools.cached_property
    def _wanted(self) -> list[Arrays]:
        """JAX's results. Empty if it cannot run the function, which leaves the model unverified."""
        try:
            return self._played(self._calls, lambda entry, inputs: self._signatures[entry.name].in_jax(inputs))
        except NotRunnable:
            return []

    def _played(self, calls: _Calls, run: Run) -> list[Arrays]:
        """The results of a function that takes and gives the state, when that is carried from call to call."""
        values, results = {x: np.array(x.initial) for x in self._variables}, list[Arrays]()
        for entry, inputs in calls:
            outputs = run(entry, {**inputs, **{x.name: values[x.variable] for x in entry.inputs if x.variable}})
            values |= {x.variable: outputs[x.name] for x in entry.outputs if x.variable}
            results.append({x.name: outputs[x.name] for x in entry.external.outputs})
        return results

    def _compared(
        self, signature: str, got: Sequence[tuple[int, Arrays]], wanted: Sequence[Arrays], runtime: Runtime
    ) -> list[Comparison]:
        """Each output over all the calls, which are its first axis."""
        entry, options = self._signatures[signature].entry, self._options
        judge: Judge = (
            Closeness.of(entry, options) if options.quantize == "none" else Fidelity.of(options, entry.outputs)
        )
        if isinstance(judge, Fidelity):  # A few calls are too few to count top choices in.
            judge = dataclasses.replace(judge, min_top1=0, max_kl=None) if self._has_twin else judge

        def stacks(name: str) -> Iterator[Array]:
            yield np.stack([outputs[name] for _, outputs in got])
            yield np.stack([wanted[i][name] for i, _ in got])

        return [judge(x.name, *stacks(x.name), finite_only=True) for x in entry.external.outputs]

    def _conclude(self, check: Check, repeated: Sequence[tuple[Arrays, Arrays]]) -> None:
        """`repeated` has the results of calls after the reset, each with those of the same call before it."""
        changed = [name for x, y in repeated for name in x if not np.array_equal(x[name], y[name], equal_nan=True)]
        if wrong := [x for x in check.outputs if not x.passed]:
            is_noise = wrong[0].snr is not None and not wrong[0].mismatch
            detail = f"{wrong[0].name} {shortfall(wrong[0])}" if is_noise else messages.difference(wrong)
            check.status, check.detail = "fail", detail
        elif changed:
            check.status, check.detail = "fail", f"{changed[0]} is not after the reset what it was at the start"
        elif not any(x.elements for x in check.outputs):
            check.status, check.detail = "inconclusive", messages.NOTHING_FINITE

    def _new_check(self, cases: Cases, runtime: Runtime, calls: int) -> Check:
        return Check(
            signature=cases.entry.name,
            sample=f"{calls // len(self._signatures)} calls and a reset",
            origin="user" if cases.given else "generated",
            runtime=runtime.name,
            status="pass",
            decisive=runtime.is_decisive,
        )
