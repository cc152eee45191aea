"""A chat model that LiteRT-LM runs, made from one step function.

`contract` finds the function's parts, `entries` derives the runtime's signatures, and `storage` lays out their cache.
`bundle` packs the model with its tokenizer and its translated chat `template`. The quantizer is calibrated on `text`,
and `check` compares the model's `logits` with the `reference` on that text, and then runs the `engine`, which holds a
`conversation`. `kernels` picks the CPU's fastest ops for the cache.
`gpu` has what the runtime's GPU back end needs, and `gpu_check` runs the bundle there.
"""

import bisect
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from jax2tflite.emitter import compiler, quantize, targets
from jax2tflite.emitter.formats import Format
from jax2tflite.emitter.formats.litertlm import bundle, contract, entries as derived, gpu, kernels, storage
from jax2tflite.emitter.formats.litertlm.check import check
from jax2tflite.emitter.formats.litertlm.examination import Examination
from jax2tflite.emitter.formats.litertlm.logits import with_a_budget
from jax2tflite.emitter.formats.litertlm.template import Template
from jax2tflite.emitter.formats.litertlm.text import Text
from jax2tflite.emitter.formats.tflite import TfLite
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array, Program, dims
from jax2tflite.emitter.parity import divergence
from jax2tflite.emitter.passes import SELECTED, Pass
from jax2tflite.emitter.passes.quantize.kv_cache import quantize_caches
from jax2tflite.emitter.provenance import Provenance
from jax2tflite.emitter.quantize.editing import drop_unused_buffers
from jax2tflite.files.tokenizer import Tokenizer
from jax2tflite.schemas import InvalidTokenizer, Language, Options, Report

_USUAL_TOKENS = 2048


class Chat(TfLite):
    verify = Format.verify

    @cached_property
    def target(self) -> targets.Target:
        target = targets.named(self.options.target)
        return gpu.adapted(target) if self.options.is_for_a_gpu else target

    def prepare(self, entries: list[Entry], samples: Sequence[Path], tokenizer: Mapping[str, Path]) -> list[Program]:
        if not self.options.is_for_a_gpu:  # LiteRT-LM has a current LiteRT
            self.options = self.options.model_copy(update={"target": "litert"})
        options = self.options
        if any(entry.obstacles for entry in entries):
            compiler.legalize_all(entries, options)  # refuses, and lists the obstacles of both stages
        for entry in entries:
            divergence.check(entry, [], self.limits.run_seconds)
        self.tokenizer, self.steps = Tokenizer(tokenizer), contract.steps_of(entries, self.limits)
        if options.is_for_a_gpu:
            gpu.check_request(self.steps, options)
        self.template = Template.of(self.tokenizer)
        self.facts = _facts(self.steps, self.tokenizer, options)
        self.text = Text(samples, self.tokenizer, self.facts.most_tokens)
        self.entries = derived.served(self.steps, options, self.limits)
        if options.is_for_a_gpu:  # each prefill has its own shaders, and only LiteRT-LM runs those
            self.text.lengthen_first_opening(sum(entry.inputs[0].shape[1] for entry in self.entries))
        self.adapt([entry.program for entry in self.entries])
        self.extra = (
            [derived.calibrating(self.steps, self.text.window, options, self.limits)] if options.uses_samples else []
        )
        inputs = {entry.name: _calibration_inputs(entry, self.text) for entry in self.extra}
        budgeted = with_a_budget(options) if self.extra else options
        self.quantizer = quantize.Quantizer(self.entries + self.extra, budgeted, inputs, self.stage)
        caching = Pass("quantize the cache", SELECTED, self._quantize_caches, jointly=True, changes_outputs=True)
        has_int8_cache = options.may_quantize_cache and options.quantize_cache == "int8"
        self.passes = [*self.quantizer.passes, *[caching] * has_int8_cache]
        self.tuning = [Pass("attend to rows in use", SELECTED, derived.on_rows_in_use, lambda x: not x.is_for_a_gpu)]
        return [entry.program for entry in self.entries + self.extra]

    def _quantize_caches(self, programs: Sequence[Program]) -> list[Program]:
        quantized = quantize_caches(programs, self.quantizer.moments, "input_pos", self.facts.most_tokens)
        return list(map(storage.named_by_layout, quantized))

    def write(self, programs: list[Program], report: Report, output: Path, source: Provenance) -> Path:
        self.entries = list(map(derived.with_ports_of, self.entries, programs))
        safe = list(map(storage.safe_in_place, programs))
        copied = [entry.name for entry, before, after in zip(self.entries, programs, safe) if after is not before]
        report.language = self.facts
        advice = _advice(self.entries, copied, bool(programs[0].computed_sizes), self.facts, self.tokenizer)
        report.notes += advice + self.template.notes
        self.build(self.entries + self.extra, safe, report, source)
        if not self.options.is_for_a_gpu:
            kernels.use_fast_kernels(self.model)
        path, self.packed = self.save(report, self.scratch / "model.tflite"), self.scratch / "model.litertlm"
        for signature in report.signatures:  # a cache's result may not declare its symbolic size
            by_name = {x.name: x for x in signature.inputs}
            for x in signature.outputs:
                x.shape = by_name.get(x.name, x).shape
        if not self.options.runs_on_a_gpu:  # that check looks up the source lines of ops
            del self.model  # frees the weights before the check
        bundle.write(path, self.template, self.facts, self.packed)
        report.model = self.stored.facts.model_copy(update={"size": self.packed.stat().st_size})
        return self.packed  # LiteRT-LM loads only a file with this suffix

    def after_quantizing(self, done: quantize.Quantized) -> None:
        """Removes the calibration signature, which is the model's last."""
        if self.extra:
            del done.model.subgraphs[done.model.signatures.pop().subgraphIndex :]
            drop_unused_buffers(done.model)
            if not self.text.is_held_out:
                done.notes.append("The text is too short to hold some out, so the check uses the calibration text.")

    def check(self, report: Report) -> None:
        options = self.parity.options if self.is_dynamic else self.options
        exam = Examination(self.steps, self.entries, self.template, self.text, options, self.limits, report, self.facts)
        check(exam, self.stored.path, self.packed)
        if report.gpu and any(each.failed and not each.decisive for each in report.checks):
            tokens, seconds = self.text.passages[0].tokens, self.limits.run_seconds
            report.gpu.float16_overflows = gpu.overflows(self.model, self.stored, self.entries, tokens, seconds)
            report.notes += [f"In float16, {each}" for each in report.gpu.float16_overflows[:1]]


def _facts(steps: contract.Steps, tokenizer: Tokenizer, options: Options) -> Language:
    decode, grows = steps.decode, dims.is_symbolic(steps.context)
    assert decode.logits
    if (vocabulary := decode.logits.shape[-1]) < tokenizer.size:
        raise InvalidTokenizer(
            f"The tokenizer has {tokenizer.size} tokens, and {decode.logits.name} scores {vocabulary}. "
            "Give the tokenizer that the model was trained with."
        )
    most = (
        tokenizer.most_tokens or _USUAL_TOKENS if grows else min(steps.context, tokenizer.most_tokens or steps.context)
    )
    if grows and (violated := decode.entry.constraints.violated)({str(steps.context): most}):
        most = bisect.bisect(range(1, most), False, key=lambda rows: bool(violated({str(steps.context): rows})))
    backends = ["cpu", "gpu"] if options.is_for_a_gpu else ["cpu"]
    return Language(most_tokens=most, grows=grows, stop_tokens=tokenizer.stops, backends=backends)


def _calibration_inputs(entry: Entry, text: Text) -> list[dict[str, Array]]:
    positions = np.arange(entry.inputs[0].shape[1], dtype=np.int32)
    rows = np.array(text.calibration_rows(len(positions)), np.int32)
    return [{"tokens": row[None], "input_pos": positions} for row in rows]


def _advice(
    entries: Sequence[Entry], copied: Sequence[str], reads_rows_in_use: bool, facts: Language, tokenizer: Tokenizer
) -> list[str]:
    notes = []
    if copied:
        notes.append(
            f"Each call of {', '.join(copied)} copies the cache. It is written in place if the function "
            "updates it once with `lax.dynamic_update_slice`, and reads only the result."
        )
    if not reads_rows_in_use and facts.backends == ["cpu"]:
        notes.append(
            "Attention reads all of the cache. It reads only the rows in use if the function computes a causal mask "
            "from the positions, and applies it just before the softmax."
        )
    if all(entry.inputs[0].shape == (1, 1) for entry in entries):
        notes.append("A prompt is read a token at a time. Export the function for a symbolic number of tokens.")
    if not tokenizer.chats:
        notes.append("The tokenizer has no chat template, so the model continues each message as plain text.")
    return notes


FORMAT = Chat
