"""A .tflite's description, a comparison of two, and the gate, as plain text."""

from collections.abc import Iterator, Sequence

from jax2tflite.schemas.problem import listed
from jax2tflite.schemas.release import BudgetCheck, ModelComparison, ModelDescription, spelled_bytes, spelled_change

_LISTED = 8


def description(model: ModelDescription) -> Iterator[str]:
    yield f"A .tflite of {model.size:,} bytes, for runtime {model.oldest_runtime} or later. SHA-256 {model.sha256}"
    for signature in model.signatures:
        yield f"Signature {signature.name}:" if signature.name else "No signature. The first subgraph has:"
        width = max((len(x.name) for x in (*signature.inputs, *signature.outputs)), default=0)
        for side, tensors in (("in ", signature.inputs), ("out", signature.outputs)):
            for x in tensors:
                scaled = "" if x.scale is None else f"  scale {x.scale:.9g}, zero point {x.zero_point}"
                yield f"  {side}  {x.name:{width}}  {x.spelled}{scaled}"
    yield from (f"Metadata {name}: {' '.join(value.split())[:500]}" for name, value in model.metadata.items())
    yield f"{sum(model.ops.values()):,} ops: {', '.join(f'{count} {op}' for op, count in model.ops.items()) or 'none'}."


def rows(found: ModelComparison) -> Iterator[tuple[str, str, str, str]]:
    """What was compared, its old and its new figure, and the change. Every rendering shows these."""
    old, new = found.old, found.new
    yield "Size", spelled_bytes(old.size), spelled_bytes(new.size), spelled_change(new.size / old.size)
    yield "Oldest runtime", old.oldest_runtime, new.oldest_runtime, ""
    changed = listed([f"{op} {after - before:+d}" for op, (before, after) in found.changed_ops.items()], most=_LISTED)
    yield "Ops", f"{sum(old.ops.values()):,}", f"{sum(new.ops.values()):,}", changed or "the same"
    for x in found.latency:
        shapes = listed([f"{name}{shape}" for name, shape in x.shapes.items()], most=4)
        spread = f"{spelled_change(x.low)} to {spelled_change(x.high)} in half of {x.rounds} rounds"
        title = f"Latency of {x.signature}" if found.new.signatures[1:] else "Latency"
        yield title, f"{x.old_ms:g} ms", f"{x.new_ms:g} ms", f"{spelled_change(x.ratio)} ({spread}), at {shapes}"
    outputs = sorted(found.outputs, key=lambda x: -x.severity)
    for y in outputs[:_LISTED]:
        inputs = y.worst_sample if y.generated else f"{y.samples} sample{'s' * (y.samples > 1)}"
        facts = [f"drift {y.spelled} on {inputs}"]
        facts += [f"largest difference {y.max_abs_difference:.3g}"] if y.max_abs_difference else []
        facts += [] if y.top1 is None else [f"top-1 agreement {y.top1:.1%}"]
        name = f"{y.signature}/{y.name}" if found.new.signatures[1:] else y.name
        yield f"Output {name}", "", "", ", ".join(facts) if y.drift != 0 else f"identical on {inputs}"
    yield from [(f"{len(outputs) - _LISTED} more outputs", "", "", "no larger drift")] if outputs[_LISTED:] else []


def comparison(found: ModelComparison) -> Iterator[str]:
    table = [("", "old", "new", "change"), *rows(found)]
    widths = [max(len(row[i]) for row in table) for i in range(3)]
    for title, old, new, change in table:
        yield f"  {title:{widths[0]}}  {old:>{widths[1]}}  {new:>{widths[2]}}  {change}".rstrip()
    yield from found.signature_changes or ["The signatures are the same."]
    yield from (f"Not compared: {reason}" for reason in found.unmeasured)
    yield from (f"Note: {note}" for note in found.notes)


def gate(checks: Sequence[BudgetCheck]) -> Iterator[str]:
    yield from ["Gate:"] if checks else []
    yield from (f"  {'ok  ' if x.passed else 'FAIL'}  {x.message}" for x in checks)
