"""When a quantized model fails the parity check, converts it with other options, so as to suggest only what works."""

import itertools
from collections.abc import Callable, Iterator

from pydantic import ValidationError

from jax2tflite.schemas import LayerLoss, Options, Remedy, Report, listed
from jax2tflite.schemas.options import GATE_OPTIONS
from jax2tflite.schemas.problem import Refusal

_FINER = {"int4_weights": "int8_weights", "int8": "int16x8", "int16x8": "int8_weights", "int8_weights": "float16"}
_MOST_TRIED, _MOST_SKIPPED = 4, 3
_NEAR_THE_WORST = 10
"""In dB. Leaving out a layer that loses much less than the worst one would change nothing."""


def add_remedies(report: Report, options: Options, convert: Callable[[Options], Report], seconds: float) -> None:
    """Tries options until some pass, and adds the outcome to the report. The trials take about `seconds` at most."""
    found, culprit = report.quantization, report.culprit
    if not (found and culprit and culprit.cause == "quantization") or report.language:
        return
    affordable = int(seconds // max(sum(report.seconds.values()), 1e-3))
    losses = found.losses if culprit.op else []  # or no layer is to blame
    for changes, changed in itertools.islice(_candidates(options, losses), min(affordable, _MOST_TRIED)):
        try:
            other = convert(changed)
        except Refusal:
            continue
        outputs = [x for check in other.checks if check.decisive for x in check.outputs]
        ratios = [x.snr for x in (*outputs, *(x.channels for x in outputs)) if x and x.snr is not None]
        found.remedies.append(Remedy(options=changes, passed=other.verdict == "pass", snr=min(ratios, default=None)))
        if other.verdict == "pass":
            break
    passed, failed = ([_spelled(x) for x in found.remedies if x.passed == verdict] for verdict in (True, False))
    outcome = f" Converted with {passed[0]}, the model passes." if passed else ""
    outcome += f" It also fails with {listed(failed)}." if failed else ""
    outcome += "" if affordable else " The conversion is too slow to try other options for you."
    culprit.remedy += outcome
    report.summary += outcome


def _candidates(options: Options, losses: list[LayerLoss]) -> Iterator[tuple[dict[str, str], Options]]:
    """The smallest change first. Those that the target or the format does not accept are left out."""
    worst = [x.layer for x in losses if x.layer and x.snr < losses[0].snr + _NEAR_THE_WORST]
    changes = [{"quantize_io": "float"}] if options.quantize_io == "integer" else []
    if 0 < len(worst) <= _MOST_SKIPPED:
        changes.insert(0, {"quantize_skip": ",".join([*options.skipped_layers, *worst])})
    mode: str | None = options.quantize
    while mode := _FINER.get(mode or ""):
        has_no_ports = options.quantize_io == "integer" and mode != "int16x8"
        changes.append({"quantize": mode} | ({"quantize_io": "float"} if has_no_ports else {}))
    for change in changes:
        try:
            yield (
                change,
                Options.model_validate(options.model_dump(exclude_unset=True, exclude={*GATE_OPTIONS}) | change),
            )
        except ValidationError:
            continue


def _spelled(remedy: Remedy) -> str:
    options = " and ".join(f"{name}={value}" for name, value in remedy.options.items())
    return options if remedy.snr is None else f"{options} ({remedy.snr:g} dB)"
