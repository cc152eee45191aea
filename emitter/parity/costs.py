"""Attributes a model's latency and memory to the source lines and modules of the function.

XNNPACK does not profile the operators that it takes over, so one operator of each kind and shape is timed in isolation.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.parity import attribution
from jax2tflite.emitter.parity.tracing import Call
from jax2tflite.emitter.runtimes import Binding, Interpreter
from jax2tflite.emitter.tflite import ModelFile, Operator, is_resizable, shape_of, size_of, type_of
from jax2tflite.emitter.tflite.excerpts import Excerpts
from jax2tflite.emitter.tflite.memory import Liveness, Shapes
from jax2tflite.emitter.tflite.uses import called_fields
from jax2tflite.files.scratch import scratch_folder
from jax2tflite.schemas import Costs, LineCost

_SECONDS_PER_OP, _MOST_LINES, _MOST_BY_MEMORY = 0.002, 15, 5
_FEW_ELEMENTS = 1 << 20
"""Up to this many integers or booleans keep their values when an operator is timed. Other operands are ones."""
_WORTH_ENTERING = 0.05
"""A loop or a branch that takes at least this fraction of the time is broken down further."""


@dataclasses.dataclass(eq=False)
class _Line:
    seconds: float = 0
    peak_bytes: int = 0
    ops: list[Operator] = dataclasses.field(default_factory=list)

    def cost(self) -> LineCost:
        source, module = attribution.merged([op.origin for op in self.ops])
        ms, ops = milliseconds(self.seconds), dict(Counter(op.name for op in self.ops))
        return LineCost(source=source, module=module, ms=ms, peak_bytes=self.peak_bytes, ops=ops)


def milliseconds(seconds: float) -> float:
    return float(f"{1000 * seconds:.3g}")


def measure(model: ModelFile, interpreter: Interpreter, call: Call, seconds: float) -> Costs:
    """`seconds` is the latency of the whole call, which is apportioned to the lines."""
    survey = _Survey(model, interpreter, seconds)
    peak, lines = survey.apportion(call, seconds), list(survey.lines.values())
    slowest = sorted(lines, key=lambda x: -x.seconds)
    largest = sorted(lines, key=lambda x: -x.peak_bytes)[:_MOST_BY_MEMORY]
    listed = [x for i, x in enumerate(slowest) if i < _MOST_LINES or x in largest]
    other_ms = milliseconds(sum(x.seconds for x in lines if x not in listed))
    return Costs(peak_bytes=peak, lines=[x.cost() for x in listed], other_ms=other_ms)


class _Survey:
    def __init__(self, model: ModelFile, interpreter: Interpreter, seconds: float) -> None:
        self._model, self._interpreter, self._seconds = model, interpreter, seconds
        self.lines: dict[Hashable, _Line] = {}

    def apportion(self, call: Call, seconds: float) -> int:
        """Returns the most bytes that the subgraph's tensors hold at once."""
        index = call.binding.subgraph
        every = [Operator(self._model, index, raw) for raw in self._model.subgraphs[index].operators]
        weights = {op.raw.outputs[0]: op for op in every if op.widens_weights}
        ops = [op for op in every if op not in weights.values()]
        shapes, values = self._observed(call, ops)
        times, inner = self._times(ops, weights, shapes, values), {}
        scale = seconds / (sum(times) or 1)
        for op, time in sorted(zip(ops, times), key=lambda pair: -pair[1]):  # a line lists its slowest op first
            self._line(op).ops.append(op)
            if time * scale > _WORTH_ENTERING * self._seconds and (region := self._region(op, values)):
                inner[op.raw] = self.apportion(region, time * scale)
            else:
                self._line(op).seconds += time * scale
        return self._peak(call, shapes, inner)

    def _line(self, op: Operator) -> _Line:
        return self.lines.setdefault(attribution.place_of(op.origin), _Line())

    def _observed(self, call: Call, ops: Sequence[Operator]) -> tuple[Shapes, dict[int, Array]]:
        """The shape of each tensor, and the values of those that may decide how much work an operator does."""
        model, binding = self._interpreter.model, call.binding
        tensors = self._model.subgraphs[binding.subgraph].tensors

        def affects_work(op: Operator, i: int) -> bool:
            is_few = type_of(tensors[i]).startswith(("int", "bool")) and size_of(tensors[i]) < _FEW_ELEMENTS
            return is_few or bool(called_fields(op.options))

        wanted = sorted({int(i) for op in ops for i in op.raw.inputs if i >= 0 and affects_work(op, i)})
        if not wanted and not any(map(is_resizable, tensors)):
            return list(map(shape_of, tensors)), {}
        with scratch_folder() as folder:
            model.copy_with_outputs(binding.subgraph, wanted, path := Path(folder, "model"))
            binding = dataclasses.replace(binding, outputs={str(i): i for i in wanted})
            run = self._interpreter.worker.run(path, binding, call.inputs, delegated=False, shapes=len(tensors))
        return run.shapes, dict(zip(wanted, run.outputs.values()))

    def _times(
        self, ops: Sequence[Operator], weights: Mapping[int, Operator], shapes: Shapes, values: Mapping[int, Array]
    ) -> list[float]:
        def kind(op: Operator) -> Hashable:
            sizes = tuple(tuple(shapes[i]) for i in (*op.raw.inputs, *op.raw.outputs) if i >= 0)
            return op if called_fields(op.options) else (op.name, sizes, *((x.type, not x.buffer) for x in op.inputs))

        kinds, excerpts, times = list(map(kind, ops)), Excerpts(self._model, self._interpreter.model.buffer), {}
        added = {
            key: excerpts.add([*(weights[i] for i in op.raw.inputs if i in weights), op], shapes, op.raw.outputs)
            for key, op in dict(zip(kinds, ops)).items()
        }
        with scratch_folder() as folder:
            excerpts.file.write(path := Path(folder, "model"))
            for key, (subgraph, inputs) in added.items():
                given = {str(old): values[old] for old in inputs if old in values}
                binding = Binding(subgraph, {name: inputs[int(name)] for name in given}, {})
                ones = [new for old, new in inputs.items() if old not in values]
                run = self._interpreter.worker.run(path, binding, given, True, _SECONDS_PER_OP, ones=ones)
                times[key] = run.seconds
        return [times[key] for key in kinds]

    def _region(self, op: Operator, values: Mapping[int, Array]) -> Call | None:
        """A loop's first iteration, or the branch that is taken."""
        operands = [values[i] for i in op.raw.inputs] if called_fields(op.options) else []
        if isinstance(op.options, schema.WhileOptionsT):
            test = Call.of(self._model, op.options.condSubgraphIndex, operands)
            body = Call.of(self._model, op.options.bodySubgraphIndex, operands)
            return body if test.results(self._interpreter)[0].all() else None
        return Call.of_branch(self._model, op.options, operands) if isinstance(op.options, schema.IfOptionsT) else None

    def _peak(self, call: Call, shapes: Shapes, inner: Mapping[Any, int]) -> int:
        """`inner` has the peaks inside loops and branches, by their `OperatorT`."""
        liveness, writers = Liveness(self._model, call.binding.subgraph, shapes), defaultdict(list)
        for n, op in enumerate(liveness.ops):
            writers[self._line(op)].append(n)
        for line, own in writers.items():
            line.peak_bytes = max(line.peak_bytes, *liveness.held(own))
        return liveness.peak(inner.get(op.raw, 0) for op in liveness.ops)
