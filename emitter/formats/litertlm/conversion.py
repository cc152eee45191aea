"""The stages of a language model's conversion, after its artifacts are imported."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jax2tflite.emitter import compiler, quantize, signatures
from jax2tflite.emitter.formats.litertlm import bundle, contract, entries as derived, storage
from jax2tflite.emitter.formats.litertlm.check import Examiner, with_a_budget
from jax2tflite.emitter.formats.litertlm.text import Text
from jax2tflite.emitter.formats.litertlm.tokenizer import Tokenizer
from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import dims
from jax2tflite.emitter.provenance import Provenance
from jax2tflite.emitter.quantize.editing import drop_unused_buffers
from jax2tflite.emitter.reporting import Progress, unchecked
from jax2tflite.emitter.tflite import ModelFile, StoredModel
from jax2tflite.schemas import InvalidTokenizer, Language, Limits, Options, Report

_USUAL_TOKENS = 2048


def convert(
    given: Sequence[Entry],
    tokenizer_files: Mapping[str, Path],
    samples: Sequence[Path],
    output: Path,
    options: Options,
    limits: Limits,
    source: Provenance,
    stage: Progress,
) -> Report:
    asked, options = options, options.model_copy(update={"target": "litert"})  # LiteRT-LM holds a current LiteRT
    tokenizer, steps = Tokenizer(tokenizer_files), contract.steps_of(given, limits)
    facts = _facts(steps, tokenizer)
    text = Text(samples, tokenizer, facts.most_tokens)
    entries = derived.served(steps, options, limits)
    extra = [derived.calibrating(steps, text.window, options, limits)] if options.learns else []

    budgeted = with_a_budget(options) if extra else options
    quantizer = quantize.Quantizer(entries + extra, budgeted, _samples(extra, text), stage)
    optimized = compiler.optimize([entry.program for entry in entries + extra], options, quantizer.passes)
    programs = list(map(storage.safe_in_place, optimized))
    copied = [entry.name for entry, before, after in zip(entries, optimized, programs) if after is not before]
    stage("emit")
    programs = compiler.fit(programs, options)
    model = compiler.emit(entries + extra, programs, options)
    report = unchecked(entries, asked, converted=True)
    report.language = facts
    report.notes += _advice(entries, copied, facts, tokenizer)
    model.metadata |= source.entries(asked, report.versions)
    if options.quantize == "none":
        model, notes = quantize.with_integer_weights(model, options)
        report.notes += notes
    else:
        stage("quantize")
        model = _quantized(quantizer.quantize(model, programs), extra, text, report)

    with tempfile.TemporaryDirectory(prefix="litertlm-") as folder:
        model.write(path := Path(folder, "model.tflite"))
        bundle.write(path, tokenizer, facts.most_tokens, packed := Path(folder, "model.litertlm"))
        stored = StoredModel(path)
        report.model = stored.facts.model_copy(update={"size": packed.stat().st_size})
        report.signatures = signatures.of_tflite(entries, stored, model)
        del model
        if options.parity != "off":
            stage("check")
            Examiner(steps, entries, tokenizer, text, options, limits, report, facts).check(path, packed)
        shutil.move(packed, output)  # the runtime loads no file without that suffix
    return report


def _facts(steps: contract.Steps, tokenizer: Tokenizer) -> Language:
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
    while grows and decode.entry.constraints.violated({str(steps.context): most}):
        most -= 1 + most // 64
    return Language(most_tokens=most, grows=grows, stop_tokens=tokenizer.stops)


def _advice(entries: Sequence[Entry], copied: Sequence[str], facts: Language, tokenizer: Tokenizer) -> list[str]:
    notes = []
    if copied:
        notes.append(
            f"Each call of {', '.join(copied)} copies the cache. It is written in place if the function "
            "updates it once with `lax.dynamic_update_slice`, and reads only the result."
        )
    if not facts.grows:
        notes.append("Attention reads all of a fixed cache. On the CPU, one of symbolic length is faster.")
    if all(entry.inputs[0].shape == (1, 1) for entry in entries):
        notes.append("A prompt is read a token at a time. Export the function for a symbolic number of tokens.")
    if not tokenizer.chats:
        notes.append("The tokenizer has no chat template, so the model continues each message as plain text.")
    return notes


def _samples(extra: Sequence[Entry], text: Text) -> dict[str, list[dict[str, np.ndarray]]]:
    samples = {}
    for entry in extra:
        positions = np.arange(entry.inputs[0].shape[1], dtype=np.int32)
        rows = np.array(text.to_learn_from(len(positions)), np.int32)
        samples[entry.name] = [{"tokens": row[None], "input_pos": positions} for row in rows]
    return samples


def _quantized(done: quantize.Quantized, extra: Sequence[Entry], text: Text, report: Report) -> ModelFile:
    """The calibration signature is the last, and does not stay in the model."""
    report.quantization = done.facts
    report.notes += done.notes
    if extra:
        del done.model.subgraphs[done.model.signatures.pop().subgraphIndex :]
        drop_unused_buffers(done.model)
        if not text.is_held_out:
            report.notes.append("The text is too short to hold some out, so the check is on what the quantizer saw.")
    return done.model
