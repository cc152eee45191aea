"""A report as JUnit XML, which build servers show as tests."""

import re
from collections.abc import Iterable
from xml.etree import ElementTree

from jax2tflite.schemas.report import Check, Report

_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit_xml(report: Report) -> str:
    """One test for the verdict, and one for each check and budget. A check that only advises is at worst skipped."""
    suite = ElementTree.Element("testsuite", name="jax2tflite parity", time=f"{sum(report.seconds.values()):.3f}")
    if report.created_at:
        suite.set("timestamp", report.created_at.strftime("%Y-%m-%dT%H:%M:%S"))
    properties = ElementTree.SubElement(suite, "properties")
    for file in report.files:
        ElementTree.SubElement(properties, "property", name=f"{file.part}: {file.name}", value=f"sha256:{file.sha256}")
    outcome = {"fail": "failure", "unverified": "error", "off": "skipped"}.get(report.verdict)
    add_test(suite, "parity", "verdict", outcome, report.summary, "\n".join(report.notes))
    for check in report.checks:
        name = f"{check.sample} on {check.runtime}"
        add_test(suite, f"parity.{check.signature}", name, _outcome(check), check.detail, _measurements(check))
    for budget in report.gate:
        add_test(suite, "gate", budget.name, None if budget.passed else "failure", budget.message, "")
    return document([suite])


def document(suites: Iterable[ElementTree.Element]) -> str:
    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    root = ElementTree.Element("testsuites")
    for suite in suites:
        suite.attrib.update({name: str(len(suite.findall(path))) for name, path in counts.items()})
        root.append(suite)
    ElementTree.indent(root)
    text = ElementTree.tostring(root, encoding="unicode")
    # Names come from the artifact, and XML has no way at all to write most control characters.
    return '<?xml version="1.0" encoding="utf-8"?>\n' + _NOT_IN_XML.sub("\ufffd", text) + "\n"


def _outcome(check: Check) -> str | None:
    if check.status == "pass":
        return None
    return "failure" if check.failed and check.decisive else "skipped"


def _measurements(check: Check) -> str:
    return "\n".join(
        f"{each.name}: {each.outside} of {each.elements} outside the tolerance, largest error {each.max_abs_error}"
        for each in check.outputs
    )


def add_test(suite: ElementTree.Element, group: str, name: str, outcome: str | None, message: str, more: str) -> None:
    test = ElementTree.SubElement(suite, "testcase", classname=group, name=name)
    if outcome:
        ElementTree.SubElement(test, outcome, message=message).text = message
    if more:
        ElementTree.SubElement(test, "system-out").text = more
