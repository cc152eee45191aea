"""The report's deployment section: latency, XNNPACK's coverage, and the ops that other targets would not run."""

import contextlib
import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from jax2tflite.emitter.ir import reachable
from jax2tflite.emitter.parity import attribution, costs
from jax2tflite.emitter.parity.cases import Cases
from jax2tflite.emitter.parity.tracing import Call
from jax2tflite.emitter.runtimes import Interpreter, RunFailed, RuntimeMissing, bind
from jax2tflite.emitter.runtimes.interpreter import Run
from jax2tflite.emitter.tflite import Misfits, ModelFile, Operator, operators
from jax2tflite.schemas import Deployment, Finding, Timing

_RUNS, _LEAST_SECONDS, _MOST_SECONDS = 5, 0.02, 1
"""A model is timed for about this many runs, within these bounds on their total time."""
_WORTH_A_BREAKDOWN = 1e-4


def survey(
    model: ModelFile, interpreter: Interpreter, signatures: Sequence[Cases], obstacles: Mapping[str, Misfits]
) -> Deployment:
    """`interpreter` uses XNNPACK, whose partitions are observed, but only in the first subgraph.

    `obstacles` has the ops that other targets would not run, by their field in the report.
    """
    facts = Deployment.model_validate({field: _counted(ops) for field, ops in obstacles.items()})
    with contextlib.suppress(RunFailed, RuntimeMissing):
        for cases in signatures:
            run, timing = _timed(interpreter, cases)
            facts.latency_ms[cases.entry.name], facts.timings[cases.entry.name] = timing.fastest_ms, timing
            if (binding := bind(interpreter.model, cases.entry)).subgraph == 0:
                facts.xnnpack_partitions = len(run.partitions)
                facts.outside_xnnpack = _counted((op, "") for op in _left_out(model, run.partitions))
            if model.values and run.seconds >= _WORTH_A_BREAKDOWN:
                with contextlib.suppress(RunFailed):
                    call = Call(binding, cases.ordinary[0].sample.inputs)
                    facts.costs[cases.entry.name] = costs.measure(model, interpreter, call, run.seconds)
    return facts


def _timed(interpreter: Interpreter, cases: Cases) -> tuple[Run, Timing]:
    """Times the first sample. The warm-up run counts only for a model so slow that there would be no spread."""
    sample = cases.ordinary[0].sample
    warm_up = interpreter.timed(cases.entry, sample.inputs, 0)
    seconds = min(max(_RUNS * warm_up.seconds, _LEAST_SECONDS), _MOST_SECONDS)
    run = interpreter.timed(cases.entry, sample.inputs, seconds)
    if len(run.times) == 1:
        run = dataclasses.replace(run, times=warm_up.times + run.times)
    return run, Timing(
        fastest_ms=costs.milliseconds(run.seconds),
        median_ms=costs.milliseconds(statistics.median(run.times)),
        slowest_ms=costs.milliseconds(max(run.times)),
        runs=len(run.times),
        sample=sample.name,
        sizes=dict(sample.sizes),
        shapes={name: list(array.shape) for name, array in sample.inputs.items()},
    )


def _left_out(model: ModelFile, partitions: Sequence[tuple[list[int], list[int]]]) -> list[Operator]:
    """The operators that lie in no partition, which spans all those between its inputs and its outputs."""
    main = [op for op in operators(model) if op.subgraph == 0]
    makers = {index: op for op in main for index in op.raw.outputs}

    def partition(inputs: list[int], outputs: list[int]) -> set[int]:
        border = set(inputs)
        return reachable(outputs, lambda i: set(makers[i].raw.inputs) - border if i in makers else ())

    taken = {makers.get(i) for each in partitions for i in partition(*each)}
    return [op for op in main if op not in taken]


def _counted(found: Misfits) -> list[Finding]:
    """Groups the ops by source line and module, the most frequent first."""
    groups = defaultdict[tuple[str, str, Hashable], list[Operator]](list)
    for op, reason in found:
        groups[op.name, reason, attribution.place_of(op.origin)].append(op)
    findings = []
    for (name, reason, _), ops in groups.items():
        source, module = attribution.merged([op.origin for op in ops])
        findings.append(Finding(op=name, count=len(ops), source=source, module=module, reason=reason))
    return sorted(findings, key=lambda finding: -finding.count)
