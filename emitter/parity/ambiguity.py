"""Finds outputs that have several valid values on degenerate inputs, such as zeros and ties, or on NaN."""

import re
from collections.abc import Iterable, Mapping

from jax2tflite.emitter.frontend.importer import Place, Site
from jax2tflite.emitter.ir import Value
from jax2tflite.emitter.parity.tracing import MOVING, Replay

UP_TO_SIGN = re.compile(r"syev|heev|geev|gees|gesdd|gesvd|eigh|svd", re.IGNORECASE)
_BY_PARTS = ("constant", "complex", "convert", "call", "add", "subtract", "negate")
_BY_ALGORITHM = re.compile(
    r"fft|cholesky|triangular_solve|select_and_scatter|.*approx_?top_?k|(lapack|blas)_.*", re.IGNORECASE
)


def ambiguity(replay: Replay, outputs: Iterable[str], *, is_degenerate: bool, is_finite: bool) -> str | None:
    """Why all these outputs are ambiguous, or None. Eigenvalues are unique even where eigenvectors are not."""
    reasons, inner = (_reasons(each, is_degenerate, is_finite) for each in (replay.sites, replay.entry.inner))
    if not reasons and not inner:
        return None
    for place, operands in replay.dataflow.operands.items():
        own = (reason for (index, _), reason in inner.items() if index[: len(place[0])] == place[0])
        if reason := next(own, None) or next((reasons[x] for x in operands if x in reasons), None):
            reasons.setdefault(place, reason)
    results = {port.name: replay.dataflow.results[port.position] for port in replay.entry.outputs}
    found = [reasons.get(result) if (result := results[name]) else None for name in outputs]
    return found[0] if all(found) else None


def _reasons(values: Mapping[Place, tuple[Site, Value]], is_degenerate: bool, is_finite: bool) -> dict[Place, str]:
    reasons = {}
    for (index, number), (site, x) in values.items():
        is_complex_function = x.dtype.kind == "c" and not (MOVING.fullmatch(site.op) or site.op in _BY_PARTS)
        if not is_finite and (is_complex_function or _BY_ALGORITHM.fullmatch(site.op)):
            reasons[index, number] = f"where {site.op} puts NaN and infinity depends on its algorithm"
        elif not is_degenerate:
            continue
        elif (
            UP_TO_SIGN.search(site.op) and x.rank == max(y.rank for (i, _), (_, y) in values.items() if i == index) > 1
        ):
            reasons[index, number] = "a degenerate matrix has no one right set of eigenvectors or singular vectors"
        elif site.op.endswith("reduce_window") and number:
            reasons[index, number] = "StableHLO does not say which of a window's equal elements is picked"
    return reasons
