"""The messages of a parity report."""

from collections.abc import Mapping, Sequence

from jax2tflite.emitter.parity.samples import EXPECTED, format_sizes
from jax2tflite.schemas import Check, Comparison, Condition, Culprit, Report, listed

NOTHING_COMPARED = (
    "No result of the model could be compared with JAX's. "
    "Send samples on which the function is finite, or accept the model with parity=report."
)
NOTHING_FINITE = "the model runs, and JAX gives no finite result to compare"
AT_A_TIE = "the model breaks a rounding tie the other way"


def passed(checks: Sequence[Check]) -> str:
    decisive = [check for check in checks if check.decisive and check.status == "pass"]
    samples = {(check.signature, check.sample): check.origin for check in decisive if check.origin != "probe"}
    probes = len({check.key for check in decisive if check.origin == "probe"})
    kind = " and ".join(sorted({"given" if origin == "user" else origin for origin in samples.values()}))
    inputs = _count(len(samples), f"{kind} sample") + (f", {_count(probes, 'probe')}" if probes else "")
    where = f"{inputs} and {_count(len({x.runtime for x in decisive}), 'runtime')}"
    if any(check.detail == AT_A_TIE for check in decisive):
        return f"The model matches JAX on {where}, but for a rounding tie: see the notes."
    outputs = [output for check in decisive for output in check.outputs]
    if all((output.max_abs_error == 0 or not output.elements) and not output.excused for output in outputs):
        return f"The model matches JAX exactly on {where}."
    largest = max(
        (x.max_abs_error or 0 for check in decisive if check.origin != "probe" for x in check.outputs), default=0
    )
    return f"The model matches JAX on {where}; the largest error {'in a sample ' if probes else ''}is {largest:.2g}."


def failed(check: Check, report: Report, has_loop: bool) -> str:
    sizes = f" ({format_sizes(check.sizes)})" if check.sizes and format_sizes(check.sizes) not in check.sample else ""
    signature = f" of {check.signature}" if len(report.functions) > 1 else ""
    remedy = report.culprit.remedy if report.culprit else _NOT_NUMBERS[check.status]
    if check.status == "hang" and has_loop:
        remedy = "Look for a loop that ends in JAX and not in the model, or raise JAX2TFLITE_LIMIT_RUN_SECONDS."
    return f"On {_subject(check)}{signature}{sizes}, under {report.runtimes[check.runtime]}, {check.detail}. {remedy}"


def _subject(check: Check) -> str:
    return (
        f"the probe with {check.sample}"
        if check.origin == "probe"
        else check.sample.replace("generated", "generated sample")
    )


_NOT_NUMBERS = {
    "fail": "Make sure that the model was made from this artifact, with the same `dims` and weights.",
    "error": "If the model is from this artifact and jax2tflite made it, that is a bug; please report it.",
    "crash": "Do not deploy it; if jax2tflite made it, that is a bug, so please report it.",
    "hang": "The function has no loop, so the model may only be slow: raise JAX2TFLITE_LIMIT_RUN_SECONDS.",
}


def difference(outputs: Sequence[Comparison]) -> str:
    """A clause about the first of these outputs, all of which failed."""
    first = outputs[0]
    others = f", and {_count(len(outputs) - 1, 'other output')} too" if outputs[1:] else ""
    if first.mismatch or not first.worst:
        return f"{first.name} {first.mismatch}"
    return (
        f"{first.name} differs from JAX in {first.outside} of {_count(first.elements, 'element')} "
        f"({first.worst.got} for {first.worst.want} at {first.worst.index}){others}"
    )


def remedy(culprit: Culprit, output: Comparison) -> str:
    inside = f", in {culprit.inside}" if culprit.inside else ""
    at = f"{culprit.op} at {culprit.source}{inside}" + (
        ", or one next to it," if not culprit.exact else "," if inside else ""
    )
    place = f" at {culprit.op}, {culprit.source}{inside}" if culprit.op else ""
    tolerance = _tolerance(output)
    match culprit.cause:
        case "wrong_op":
            return (
                f"The op {at} is wrong: the error is {culprit.error_in:.2g} going in and {culprit.error_out:.2g} "
                "coming out, so report that to the converter's maintainers, and meanwhile write the line another way."
            )
        case "rounding":
            return f"Rounding builds up, and exceeds the tolerance{place}; {tolerance}."
        case "ill_conditioned":
            return (
                f"The function is ill-conditioned{place}: JAX's own result changes about as much when its "
                f"rounding is perturbed, so send samples that are typical of its use, or {tolerance}."
            )
        case "non_finite":
            return (
                f"NaN or infinity arises{place}, and the model does not match JAX there. Replace such numbers in the "
                "function, as `jnp.nan_to_num` does, or accept the model with parity=report if they never occur."
            )
        case "ambiguous":
            return (
                "The signs of eigenvectors and singular vectors are arbitrary, and the model's are not JAX's: fix them "
                "in the function, say by the sign of each vector's first element, or accept them with parity=report."
            )
        case "weights_differ":
            return (
                f"The weights differ: the model does not hold the numbers that the function reads{place}. "
                "Verify it with the artifact, and the `weights`, that it was made from."
            )
        case "expected_differs":
            return f"The model does match JAX here, so check the sample's {EXPECTED}{output.name}, or {tolerance}."
    return f"Nothing shows this to be rounding, so treat the model as wrong; {tolerance}."


def quantized(mode: str) -> str:
    return (
        f"The model is quantized, so no tolerance on single elements suits it. Pass quantize={mode}, to have it "
        "judged by its signal-to-noise ratio and its top choices."
    )


def _tolerance(output: Comparison) -> str:
    if output.passing_rtol is not None and output.passing_rtol < 0.5:
        return f"pass rtol={output.passing_rtol:g} if that is close enough"
    if output.rtol == 0 and output.max_abs_error == 1 and output.dtype != "bool":
        return "pass atol=1 if that is close enough"
    return "use parity=report to take it as it is"


def advice(checks: Sequence[Check], runtimes: Mapping[str, str]) -> list[str]:
    """A note for each sample with a failure that does not count towards the verdict."""
    notes: dict[tuple[str, str], str] = {}
    for check in checks:
        if check.failed and not check.decisive:
            note = f"On {_subject(check)}, under {runtimes[check.runtime]}, {check.detail}."
            notes.setdefault((check.signature, check.sample), note)
    return list(notes.values())


def tie(sample: str, place: str | None) -> str:
    return (
        f"On {sample}, a value lies on a rounding tie{f' at {place}' if place else ''}. JAX itself breaks it "
        "either way, with or without `jit` or from one machine to the next, and the model gives one of JAX's results."
    )


def untried(conditions: Sequence[Condition]) -> list[str]:
    """One note, which names each line once, with the modules and the branches that are untested there."""
    lines: dict[str, dict[str, None]] = {}
    for each in (each for each in conditions if each.source.file):
        clause = f"never {' or '.join(each.never)}{f' in {each.module}' if each.module else ''}"
        lines.setdefault(f"{each.source.file}:{each.source.line}", {})[clause] = None
    places = [f"{line} ({listed(list(clauses), '; ', most=5)})" for line, clauses in lines.items()]
    return [f"These conditions have untested branches, so send samples for them: {listed(places)}."] if places else []


def not_steady(signature: str, steps: int) -> str:
    return f"The state of {signature} was not yet steady after {steps} steps, so a longer stream may lose more."


def unreached(name: str, tried: int, bound: int) -> str:
    return f"{name} may be up to {bound}, and was tried only up to {tried}. Send a sample of the largest size in use."


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def could_not_run(reason: Exception, remedy: str) -> str:
    return f"The check could not run: {reason}. {remedy}, or accept the model with parity=report."
