"""A report, an inspection, a comparison or a failure as plain text."""

import re
from collections import Counter
from collections.abc import Iterator

from jax2tflite.reports import changes
from jax2tflite.schemas.inspection import Inspection, Tensor
from jax2tflite.schemas.problem import Problem, listed
from jax2tflite.schemas.release import ModelComparison
from jax2tflite.schemas.report import Comparison, Deployment, Report

_LISTED = 8
_MOST_LINES, _LONG_LINE = 20, 120


def evidence(report: Report) -> str:
    """The lines before the verdict: the worst outputs, any notes, and a summary of the model."""
    worst = report.worst_outputs()
    types = {(each.name, x.name): x.spelled for each in report.signatures for x in each.outputs}
    rows = [
        (report.label(check, x), types.get((check.signature, x.name), f"{x.dtype}{x.shape}"), x)
        for check, x in worst[:_LISTED]
    ]
    name_width, type_width = (max((len(str(row[i])) for row in rows), default=0) for i in (0, 1))
    lines = [
        f"  {'ok  ' if output.passed else 'FAIL'}  {name:{name_width}}  {kind:{type_width}}  {_errors(output)}"
        for name, kind, output in rows
    ]
    lines += [f"  and {len(worst) - _LISTED} outputs with no larger errors"] if worst[_LISTED:] else []
    lines += [f"Note: {note}" for note in report.notes]
    if file := report.model_file:
        lines.append(f"File: {file.name or 'unnamed'}, SHA-256 {file.sha256}")
    if model := report.model:
        facts = [f"{sum(model.ops.values()):,} ops", f"runtime {model.oldest_runtime} or later"]
        if (deployment := report.deployment) and deployment.xnnpack_partitions is not None:
            facts.append(f"{sum(each.count for each in deployment.outside_xnnpack):,} outside XNNPACK")
        lines.append(f"Model: {', '.join(facts)}.")
        lines += _costs(deployment) if deployment else ()
    return printable(
        "".join(
            f"{line}\n"
            for line in (*lines, *_signatures(report), *_for_devices(report), *_chat(report), *_release(report))
        )
    )


def _costs(deployment: Deployment) -> Iterator[str]:
    for signature, latency in list(deployment.latency_ms.items())[:_LISTED]:
        of = f" of {signature}" if len(deployment.latency_ms) > 1 else ""
        timing = deployment.timings.get(signature)
        yield f"Latency{of}: {latency:g} ms on one thread{f' ({timing.conditions})' if timing else ''}."
        if costs := deployment.costs.get(signature):
            yield f"Its tensors hold up to {costs.peak_bytes / 1e6:.3g} MB. The slowest parts:"
            for x in costs.lines[:3]:
                place = x.source.model_copy(update={"name": x.module or x.source.name})
                yield f"  {x.ms:8g} ms  {x.peak_bytes / 1e6:8.3g} MB  {place}"


def _signatures(report: Report) -> Iterator[str]:
    if report.state:
        yield f"State, in the model's variables: {listed([x.spelled for x in report.state], most=_LISTED)}."
    for signature in report.signatures:
        yield f"Signature {signature.name}{':' if signature.tensors else ', without inputs or outputs.'}"
        width = max((len(x.name) for x in (*signature.inputs[:_LISTED], *signature.outputs[:_LISTED])), default=0)
        for side, tensors in (("in ", signature.inputs), ("out", signature.outputs)):
            for x in tensors[:_LISTED]:
                scaled = "" if x.scale is None else f"  scale {x.scale:.9g}, zero point {x.zero_point}"
                yield f"  {side}{_row(x, width)}{scaled}"
            yield from [f"  and {len(tensors) - _LISTED} more in the report"] if tensors[_LISTED:] else []


def _for_devices(report: Report) -> Iterator[str]:
    if found := report.quantization:
        yield f"Weights: {sum(found.weight_bytes.values()):,} bytes, from {found.float_weight_bytes:,}."
        if found.tried:
            counts = ", ".join(f"{count} in {name}" for name, count in sorted(Counter(found.recipe.values()).items()))
            yield f"  layers: {counts}; the best of {len(found.tried)} models tried"
        yield from (f"  loses most: {x.op} at {x.source}, {x.snr:g} dB" for x in found.losses[:3])
        left = [*found.float_weights, *found.float_ops]
        yield from (f"  still float: {x.op} at {x.source}. {x.reason}" for x in left[:_LISTED])
        yield from [f"  and {len(left) - _LISTED} more in the report"] if left[_LISTED:] else []
    if report.npu:
        yield f"Vela, for an {report.npu.accelerator}: {report.npu}."
    if micro := report.micro:
        arena = f"an arena of {micro.arena_bytes:,} bytes; " if micro.arena_bytes else ""
        arena += f"resource variables: {micro.resource_variables}; " if micro.resource_variables else ""
        yield f"TFLite Micro: {arena}{', '.join(micro.registrations)}."


def _chat(report: Report) -> Iterator[str]:
    if (language := report.language) and language.answers:
        yield f"Asked {language.question!r}:"
        yield from (f"  {name:9}  {answer!r}" for name, answer in language.answers.items())


def _release(report: Report) -> Iterator[str]:
    if report.baseline:
        yield from ("Against the baseline:", *changes.comparison(report.baseline))
    yield from changes.gate(report.gate)


def comparison(found: ModelComparison) -> str:
    return printable("\n".join([*changes.comparison(found), *changes.gate(found.gate)]))


def failure(problem: Problem) -> str:
    """A few short lines for a log."""
    return printable(f"{problem.code}: " + "\n  ".join(sentences(problem)))


def sentences(problem: Problem) -> list[str]:
    """The detail, with each long line split into its sentences."""
    lines = problem.detail.splitlines()
    lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more"] if lines[_MOST_LINES:] else []
    return [x for line in lines for x in (re.split(r"(?<=\.) (?=[A-Z`])", line) if line[_LONG_LINE:] else [line])]


def _errors(output: Comparison) -> str:
    if output.max_abs_error == 0:
        return "exact"
    measures = {"error": output.max_abs_error, "passes at rtol": output.passing_rtol, "cosine": output.cosine}
    if output.is_quantized:
        measures = {"dB": output.snr, "top-1": output.top1, "KL": output.kl, "cosine": output.cosine}
        measures |= {"worst channels' dB": output.channels.snr} if output.channels else {}
        measures |= {"accuracy": output.accuracy.model, "JAX's": output.accuracy.jax} if output.accuracy else {}
    return output.mismatch or ", ".join(f"{name} {x:.6g}" for name, x in measures.items() if x is not None)


def inspection(found: Inspection) -> str:
    if found.model:
        misfits = ["The target does not run these:", *(f"  {x}" for x in found.obstacles)] if found.obstacles else []
        return printable("\n".join([*changes.description(found.model), *misfits]))
    facts = [f"for {', '.join(found.platforms)}"]
    if found.jax_version:
        facts.append(f"from JAX {found.jax_version}")
    if found.devices > 1:
        facts.append(f"on {found.devices} devices")
    if found.has_gradient:
        facts.append("with its gradient")
    width = max((len(tensor.name) for tensor in (*found.inputs, *found.outputs)), default=0)
    lines = [
        f"{found.function}, {', '.join(facts)}",
        "Inputs:",
        *(_row(tensor, width) for tensor in found.inputs),
        "Outputs:",
        *(_row(tensor, width) for tensor in found.outputs),
    ]
    if found.dimensions:
        lines.append(f"Symbolic dimensions: {', '.join(found.dimensions)}")
    lines.append(f"{sum(found.ops.values()):,} ops. {'These do not convert:' if found.obstacles else 'All convert.'}")
    lines.extend(f"  {obstacle}" for obstacle in found.obstacles)
    return printable("\n".join(lines))


def _row(tensor: Tensor, width: int) -> str:
    original = "" if tensor.dtype == tensor.jax_dtype else f"  ({tensor.jax_dtype} in JAX)"
    return f"  {tensor.name:{width}}  {tensor.spelled}{original}  {tensor.spelled_role}".rstrip()


def printable(text: str) -> str:
    """Names come from the artifact, and a terminal would obey the control characters in them."""
    return "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)
