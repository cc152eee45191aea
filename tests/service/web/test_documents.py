from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from jax2tflite.schemas.problem import Source
from jax2tflite.schemas.report import Check, Comparison, Culprit, Deployment, Element, Finding, ModelFacts, Report, Step
from jax2tflite.service.cli import display
from jax2tflite.service.web import junit_xml, report_html
from tests.service.artifacts import X, npz
from tests.service.harness import cli


def report_about(text):
    """With `text` wherever an artifact or a model can put its own."""
    source, element = Source(file=text, line=7, name=text), Element(index=[0], got="1", want="2")
    output = Comparison(name=text, passed=False, shape=[1], dtype="float32", worst=element, passing_rtol=0.25)
    check = Check(signature=text, sample="sample 1", origin="user", runtime="xnnpack", status="fail", decisive=True)
    steps = [Step(op=text, source=source, error=error) for error in (0, 0.25)]
    return Report(
        verdict="fail",
        summary=text,
        backend=None,
        functions={text: text, "other": text},
        runtimes={"xnnpack": "LiteRT"},
        checks=[
            check.model_copy(update={"outputs": [output], "detail": text}),
            check.model_copy(update={"sample": "ties", "origin": "probe", "decisive": False}),
            check.model_copy(update={"sample": "sample 2", "status": "pass"}),
        ],
        culprit=Culprit(cause="wrong_op", remedy=text, output=text, op=text, source=source, trace=steps, position=1),
        notes=[text],
        model=ModelFacts(size=1, ops={text: 1}, oldest_runtime="2.14.0"),
        deployment=Deployment(
            latency_ms={text: 1, "other": 2}, gpu_obstacles=[Finding(op=text, count=1, source=source)]
        ),
        options={"dims": text},
        versions={"jax": text},
    )


def markup_of(html):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, [name for name, _ in attributes]))
    parser.feed(html)
    return tags


def test_no_name_adds_markup_to_the_page():
    hostile = "\"'></title></svg><script src=x onload=y>"
    assert markup_of(report_html(report_about(hostile))) == markup_of(report_html(report_about("plain")))


def test_the_page_needs_no_other_file():
    html = report_html(report_about("plain"))
    assert [tag for tag, names in markup_of(html) if {"src", "href"} & set(names)] == ["link"]
    assert ('href="data:,"' in html, "url(" in html) == (True, False)


@pytest.mark.parametrize(("verdict", "element"), [("pass", None), ("unverified", "error"), ("off", "skipped")])
def test_a_bare_report_in_every_form(verdict, element):
    report = Report(verdict=verdict, summary="Because.", backend="tf")
    assert "Because." in report_html(report)
    assert display.evidence(report) == ""
    [test] = ElementTree.fromstring(junit_xml(report).encode()).iter("testcase")
    assert [child.tag for child in test] == ([element] if element else [])


def test_junit_fails_only_what_decides_the_verdict():
    suite = ElementTree.fromstring(junit_xml(report_about("a<b\x1b")).encode()).find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["4", "2", "0", "1"]
    assert suite.find("testcase/failure").get("message") == "a<b\ufffd"


def test_the_terminal_gets_no_control_characters():
    assert "\x1b" not in display.evidence(report_about("\x1b[2J"))


def test_the_command_line_writes_every_form_though_parity_fails(tmp_path, scaler):
    (tmp_path / "a").write_bytes(scaler.artifact)
    (tmp_path / "s").write_bytes(npz(x=X, expected_y=X))
    result = cli(
        *["convert", "a", "-o", "m", "--samples", "s", "--report-html", "r.html", "--junit-xml", "r.xml"], cwd=tmp_path
    )
    assert result.returncode == 1
    assert result.stderr.startswith("  FAIL  y  float32[2, 3]  error ")
    assert "Parity fails" in (tmp_path / "r.html").read_text()
    assert ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("failures") == "3"
