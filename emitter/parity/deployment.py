"""The report's deployment section: latency, XNNPACK's coverage, and the ops that other targets would not run."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence

from jax2tflite.emitter.ir import reachable
from jax2tflite.emitter.parity import costs
from jax2tflite.emitter.parity.cases import Cases
from jax2tflite.emitter.parity.tracing import Call
from jax2tflite.emitter.runtimes import Interpreter, RunFailed, RuntimeMissing, bind
from jax2tflite.emitter.tflite import Misfits, ModelFile, Operator, operators
from jax2tflite.schemas import Deployment, Finding, Source

_TIMING_SECONDS = 0.02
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
            run = interpreter.timed(cases.entry, cases.ordinary[0].sample.inputs, _TIMING_SECONDS)
            facts.latency_ms[cases.entry.name] = float(f"{1000 * run.seconds:.3g}")
            if (binding := bind(interpreter.model, cases.entry)).subgraph == 0:
                facts.xnnpack_partitions = len(run.partitions)
                facts.outside_xnnpack = _counted((op, "") for op in _left_out(model, run.partitions))
            if model.values and run.seconds >= _WORTH_A_BREAKDOWN:
                with contextlib.suppress(RunFailed):
                    call = Call(binding, cases.ordinary[0].sample.inputs)
                    facts.costs[cases.entry.name] = costs.measure(model, interpreter, call, run.seconds)
    return facts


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
    """Groups the ops by source line, the most frequent first. Each group has the name stack of its first op."""
    counts: Counter[tuple[str, str | None, int | None, str]] = Counter()
    sources: dict[tuple[str, str | None, int | None, str], Source] = {}
    for op, reason in found:
        source = op.source
        counts[key := (op.name, source.file, source.line, reason)] += 1
        sources.setdefault(key, source)
    return [Finding(op=key[0], count=n, source=sources[key], reason=key[3]) for key, n in counts.most_common()]
