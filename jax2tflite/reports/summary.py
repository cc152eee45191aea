"""A build's summary: as Markdown for a pull request, as JUnit XML, and as a few lines for a terminal."""

import re
from collections.abc import Iterable, Iterator, Sequence
from xml.etree import ElementTree

from jax2tflite.reports import changes, junit, text
from jax2tflite.schemas.build import VariantResult
from jax2tflite.schemas.problem import GateFailed
from jax2tflite.schemas.release import spelled_bytes, spelled_change

_HEADINGS = ("Variant", "Result", "Size", "Latency", "Runtime", "Parity", "Drift")


def headline(results: Sequence[VariantResult]) -> str:
    statuses = [result.status for result in results]
    return ", ".join(f"{statuses.count(x)} {x}" for x in ("failed", "built", "unchanged") if x in statuses)


def plain(results: Sequence[VariantResult]) -> str:
    table = [_HEADINGS, *map(_cells, results)]
    widths = [max(map(len, column)) for column in zip(*table)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in table]
    return text.printable("\n".join(lines))


def markdown(results: Sequence[VariantResult]) -> str:
    lines = [f"## jax2tflite: {headline(results)}", "", *_table(_HEADINGS, map(_cells, results))]
    for result in results:
        if failures := _failures(result):
            lines += ["", f"### {_escaped(result.name)} failed", "", *(f"- {_escaped(x)}" for x in failures)]
    for result in results:
        if details := list(_details(result)):
            lines += ["", f"<details><summary>{result.name}</summary>", "", *details, "", "</details>"]
    return text.printable("\n".join(lines)) + "\n"


def junit_xml(results: Sequence[VariantResult]) -> str:
    """A suite for each variant, with a test for its conversion and one for each budget."""
    suites = []
    for result in results:
        suites.append(suite := ElementTree.Element("testsuite", name=result.name, time=f"{result.seconds:.3f}"))
        problem = result.problem if result.problem and result.problem.code != GateFailed.code else None
        message, more = problem.detail if problem else "", "\n".join([result.summary or "", *result.notes]).strip()
        junit.add_test(suite, result.name, "conversion", "failure" if problem else None, message, more)
        for x in result.gate:
            junit.add_test(suite, result.name, x.name, None if x.passed else "failure", x.message, x.message)
    return junit.document(suites)


def _cells(result: VariantResult) -> tuple[str, ...]:
    size, latency, drift = "" if result.size is None else spelled_bytes(result.size), "", ""
    if result.latency_ms is not None:
        latency = f"{result.latency_ms:g} ms"
    if found := result.baseline:
        size += f" ({spelled_change(found.new.size / found.old.size)})"
        latency = next((f"{x.new_ms:g} ms ({spelled_change(x.ratio)})" for x in found.latency), latency)
        drift = worst.spelled if (worst := found.worst_output) else ""
    runtime = result.model.oldest_runtime.removesuffix(".0") if result.model else ""
    return (
        result.name,
        "FAILED" if result.problem else result.status,
        size,
        latency,
        runtime,
        result.verdict or "",
        drift,
    )


def _failures(result: VariantResult) -> list[str]:
    if not result.problem:
        return []
    broken = [check.message for check in result.gate if not check.passed]
    return broken if result.problem.code == GateFailed.code else [*text.sentences(result.problem), *broken]


def _details(result: VariantResult) -> Iterator[str]:
    if found := result.baseline:
        yield from (*_table(("", "Baseline", "New", "Change"), changes.rows(found)), "")
    facts = [] if result.problem else [f"The model is `{result.file}`.", result.summary or ""]
    facts += [check.message for check in result.gate if check.passed]
    facts += [*found.signature_changes, *found.unmeasured, *found.notes] if found else []
    yield from (f"- {_escaped(fact)}" for fact in (*facts, *result.notes) if fact)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    yield from (f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings)))
    yield from (f"| {' | '.join(_escaped(cell, keeps_code=False) for cell in row)} |" for row in rows)


def _escaped(prose: str, *, keeps_code: bool = True) -> str:
    """Names come from the artifact, and must not become markup, links or mentions in a pull request."""

    def escape(found: re.Match[str]) -> str:
        if found[0] == "@":
            return "@&#8203;"  # GitHub notifies a user even if the sign is escaped.
        return found[0] if found[0][1:] else f"\\{found[0]}"

    code = r"(?<!`)`[^`]+`(?!`)|" if keeps_code else ""
    return re.sub(code + r"[\\`*\[\]<>|~&$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", escape, " ".join(prose.split()))
