"""Holds a finished model to its budgets. A budget that cannot be measured counts as broken."""

from collections.abc import Iterator

from jax2tflite.emitter.release import inputs
from jax2tflite.emitter.release.subject import Subject
from jax2tflite.emitter.runtimes import RunFailed, RuntimeMissing
from jax2tflite.emitter.tflite.kernels import release_of
from jax2tflite.schemas import Options, listed
from jax2tflite.schemas.release import BudgetCheck, LatencyChange, ModelComparison, spelled_bytes, spelled_share

_TIMER_NOISE_MS = 0.005


def of_size(size: int, options: Options) -> Iterator[BudgetCheck]:
    if options.max_size:
        yield _in_bytes("max_size", "The model has", size, options.max_size)


def of_model(
    model: Subject, samples: inputs.Samples, options: Options, arena_bytes: int | None = None
) -> Iterator[BudgetCheck]:
    """On a microcontroller, the memory that counts is the arena's."""
    if options.max_memory and arena_bytes:
        yield _in_bytes("max_memory", "Its arena needs", arena_bytes, options.max_memory)
    elif options.max_memory:
        yield _memory(model, samples, options.max_memory)
    if limit := options.oldest_runtime:
        needed = model.stored.facts.oldest_runtime.removesuffix(".0")
        passed = release_of(needed) <= release_of(limit)[:2]
        message = f"The model needs runtime {needed}, and `oldest_runtime` is {limit}."
        if not passed:
            message += f" It is needed for {listed(model.stored.ops_newer_than(limit) or ['its signatures'])}."
        yield BudgetCheck(name="oldest_runtime", passed=passed, message=message, measured=needed, limit=limit)


def of_changes(found: ModelComparison, options: Options) -> Iterator[BudgetCheck]:
    if not options.allow_signature_change:
        changes = found.signature_changes
        message = f"{listed(changes, ' ', 8)} If that is intended, set `allow_signature_change`."
        message = message if changes else "The inputs and outputs are the baseline's."
        yield BudgetCheck(name="signature", passed=not changes, message=message, measured=len(changes), limit=0)
    if options.max_slowdown is not None:
        yield _slowdown(found, options.max_slowdown)
    if options.max_drift is not None:
        yield _drift(found, options.max_drift)


def _in_bytes(name: str, subject: str, size: int, limit: int) -> BudgetCheck:
    gap = f"{spelled_bytes(abs(size - limit))} ({spelled_share(abs(size - limit) / limit)})"
    side = "over" if size > limit else "under"
    message = f"{subject} {spelled_bytes(size)}, which is {gap} {side} the `{name}` of {spelled_bytes(limit)}."
    return BudgetCheck(name=name, passed=size <= limit, message=message, measured=size, limit=limit)


def _unmeasured(name: str, limit: float, reason: str) -> BudgetCheck:
    return BudgetCheck(name=name, passed=False, message=f"`{name}` cannot be checked. {reason}", limit=limit)


def _memory(model: Subject, samples: inputs.Samples, limit: int) -> BudgetCheck:
    peaks = []
    for key in model.signatures:
        if model.is_resizable(key) and not samples.get(key):
            reason = "The model's sizes can vary. Give a sample of the largest size, or pin the sizes with `dims`."
            return _unmeasured("max_memory", limit, reason)
        given = samples.get(key) or [inputs.generated(model, key)]
        for sample in {tuple(x.shape for x in each.inputs.values()): each for each in given}.values():
            try:
                peaks.append(model.peak_bytes(key, sample.inputs))
            except (RunFailed, RuntimeMissing) as failure:
                return _unmeasured("max_memory", limit, f"On {sample.name}, the model {failure}.")
    return _in_bytes("max_memory", "Its tensors hold up to", max(peaks), limit)


def _why_unmeasured(found: ModelComparison) -> str:
    return next(iter(found.unmeasured), "The models have no signature or no output in common.")


def _slowdown(found: ModelComparison, limit: float) -> BudgetCheck:
    def is_broken(x: LatencyChange) -> bool:
        """A model is slower only if it loses three rounds in four, by more than the timer's noise."""
        return x.ratio > limit and x.low > 1 and x.new_ms - x.old_ms > _TIMER_NOISE_MS

    shared = {x.name for x in found.old.signatures} & {x.name for x in found.new.signatures}
    if not found.latency or not shared <= {x.signature for x in found.latency}:
        return _unmeasured("max_slowdown", limit, _why_unmeasured(found))
    worst = max(found.latency, key=lambda x: (is_broken(x), x.ratio))
    subject = f"The signature `{worst.signature}`" if found.latency[1:] else "The model"
    message = (
        f"{subject} takes {worst.ratio:.2f} times as long as the baseline ({worst.new_ms:g} ms against "
        f"{worst.old_ms:g} ms), and `max_slowdown` is {limit:g}."
    )
    message += " The difference is within the noise." if worst.ratio > limit and not is_broken(worst) else ""
    return BudgetCheck(
        name="max_slowdown", passed=not is_broken(worst), message=message, measured=worst.ratio, limit=limit
    )


def _drift(found: ModelComparison, limit: float) -> BudgetCheck:
    if found.unmeasured or not (worst := found.worst_output):
        return _unmeasured("max_drift", limit, _why_unmeasured(found))
    if bare := [x.signature for x in found.outputs if x.generated]:
        return _unmeasured("max_drift", limit, f"No sample fits the signature `{bare[0]}`. Give samples for it too.")
    where = f" of `{worst.signature}`" if found.new.signatures[1:] else ""
    amount = "without bound (to NaN or infinity, or from zero)"
    amount = amount if worst.drift is None else f"by {spelled_share(worst.drift)}"
    message = (
        f"The output `{worst.name}`{where} drifts {amount} from the baseline's, most on {worst.worst_sample}, "
        f"and `max_drift` allows {spelled_share(limit)}."
    )
    passed = worst.drift is not None and worst.drift <= limit
    return BudgetCheck(name="max_drift", passed=passed, message=message, measured=worst.drift, limit=limit)
