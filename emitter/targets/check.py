"""The parity check of a .tflite: in the CPU interpreters that suit its target, and in the target's own runtimes."""

import contextlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import cast

from jax2tflite.emitter import targets
from jax2tflite.emitter.parity import deployment, foreign, quantized
from jax2tflite.emitter.parity.matching import Matcher
from jax2tflite.emitter.parity.session import Session
from jax2tflite.emitter.parity.tracing import Build, BuildTracer
from jax2tflite.emitter.runtimes import Compiled, Interpreter, Runtime, StatefulRuntime, Worker, arm
from jax2tflite.emitter.tflite import ModelFile, StoredModel
from jax2tflite.files.scratch import scratch_folder
from jax2tflite.schemas import Report
from jax2tflite.schemas.declarations import TARGETS


class TargetCheck:
    def __init__(self, target: targets.Target, parity: Session) -> None:
        """Starts the interpreters' processes, so that they load while the model is being made."""
        self._target, self._parity, seconds = target, parity, parity.limits.run_seconds
        workers: dict[str, Worker | None] = {}
        if parity.is_on:
            workers = {"xnnpack": Worker.current(seconds), "arm_xnnpack": arm.worker("ai_edge_litert", seconds)}
            if target.has_old_runtime and parity.options.quantize != "int4_weights":
                workers["tflite_runtime"] = Worker.old(seconds)
                workers["arm_tflite_runtime"] = arm.worker("tflite_runtime", seconds)
        self._workers = {name: parity.enter_context(contextlib.closing(x)) for name, x in workers.items() if x}

    def run(self, report: Report, model: StoredModel, graphs: ModelFile, build: Build | None) -> None:
        """Fills in the verdict and the deployment section. A model from another converter has no `build`."""
        if not self._workers:
            return
        if build and (reason := Compiled.obstacle(graphs)):
            report.notes.append(reason)
        runtimes, devices = self._runtimes(report, model, graphs, bool(build))
        delivered = cast(Sequence[StatefulRuntime], runtimes if self._parity.options.state == "internal" else ())
        if delivered and build:
            graphs = build.file
            graphs.write(path := Path(self._parity.enter_context(scratch_folder()), "external.tflite"))
            # The arena in the report is the delivered model's.
            runtimes, _ = self._runtimes(report.model_copy(update={"micro": None}), StoredModel(path), graphs, True)
        xnnpack = cast(Interpreter, runtimes[0])
        tracer = partial(BuildTracer, build=build) if build else partial(Matcher, graphs=graphs)
        self._parity.check(report, runtimes, tracer, None if build else foreign.quantization_of(graphs), delivered)
        if runtimes is delivered:
            return

        cases = self._parity.cases()
        ran = {x.signature for x in report.checks if x.runtime == xnnpack.name and (x.outputs or not x.failed)}
        if len(ran) == len(cases) and not any(x.status == "hang" and x.decisive for x in report.checks):
            listed = (each for each in map(targets.named, TARGETS) if each.obstacles_field)
            obstacles = {each.obstacles_field: [*each.faults(graphs), *each.misfits(graphs)] for each in listed}
            report.deployment = deployment.survey(graphs, xnnpack, cases, obstacles)
        self._target.after_verdict(report, devices, xnnpack, self._parity)

    def _runtimes(
        self, report: Report, model: StoredModel, graphs: ModelFile, is_ours: bool
    ) -> tuple[list[Runtime], Sequence[Runtime]]:
        """All of them, with XNNPACK first, and those among them that the target adds."""
        current = self._workers["xnnpack"]
        runtimes: list[Runtime] = [Interpreter(x, current, model, x == "xnnpack") for x in ("xnnpack", "builtin")]
        if is_ours and not Compiled.obstacle(graphs):
            runtimes.append(Compiled("compiled_model", current, graphs, model.path))
        devices = self._target.runtimes(graphs, model.path, self._parity, report) if is_ours else []
        runtimes += devices
        for name in ("tflite_runtime", "arm_xnnpack", "arm_tflite_runtime"):
            is_old, kind = name.endswith("tflite_runtime"), arm.Emulated if name.startswith("arm") else Interpreter
            if name in self._workers and not (is_old and quantized.has_int4(self._parity.options, report)):
                # Another converter never promised that its model runs on the old runtime.
                runtimes.append(kind(name, self._workers[name], model, True, is_decisive=is_ours or not is_old))
        return runtimes, devices
