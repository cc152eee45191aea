import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import expect

from jax2tflite.reports.html import report_html
from jax2tflite.reports.junit import junit_xml
from jax2tflite.reports.text import evidence
from jax2tflite.schemas.problem import Source
from jax2tflite.schemas.report import Check, Comparison, Culprit, Deployment, Element, Finding, ModelFacts, Report, Step
from tests.service.artifacts import X, export, npz
from tests.service.harness import cli
from tests.service.web.pages import PHONE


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


def report_of(*outputs):
    checks = [
        Check(
            signature="s", sample=f"sample {i}", origin="user", runtime="r", status="pass", decisive=True, outputs=[x]
        )
        for i, x in enumerate(outputs)
    ]
    return Report(verdict="pass", summary="Set `rtol`.", backend=None, runtimes={"r": "LiteRT"}, checks=checks)


def measured(**figures):
    return Comparison(name="y", passed=True, shape=[17, 10], dtype="float32", elements=170, **figures)


def test_each_measure_is_shown_at_its_own_worst(page):
    report = report_of(
        measured(max_abs_error=1e-6, passing_rtol=3e-4, cosine=1),
        measured(max_abs_error=0.125, passing_rtol=2e-7, cosine=0.5),
    )
    page.set_content(report_html(report))
    for heading, figure in {"Largest error": "0.125", "rtol that passes": "0.0003", "Least cosine": "0.500000"}.items():
        expect(page.locator(f"td[data-heading='{heading}']")).to_have_text(figure)
    expect(page.locator(".verdict code")).to_have_text("rtol")
    assert "error 0.125, passes at rtol 0.0003, cosine 0.5" in evidence(report)


def test_a_failing_probe_has_a_row_of_its_own(page):
    report = report_of(measured(max_abs_error=1), measured(max_abs_error=4850), measured(max_abs_error=9e9))
    for check, name, rtol in zip(report.checks[1:], ("large numbers", "other numbers"), (0.5, 0.1)):
        check.sample, check.origin, check.status = name, "probe", "fail"
        check.outputs[0].passed, check.outputs[0].passing_rtol = False, rtol
    page.set_content(report_html(report))
    expect(page.locator("#outputs td code")).to_have_text(["y, on the probe with large numbers", "y, on the samples"])
    expect(page.locator("td[data-heading='Largest error']")).to_have_text(["4.85e+03", "1"])
    assert re.search(
        r"FAIL  y, on the probe with large numbers .* 4850, .*\n  ok .* samples .* error 1\n", evidence(report)
    )


def test_the_samples_that_fail_come_first():
    report = report_of(measured(), measured(), measured())
    report.checks[2].status = "fail"
    assert re.findall(r"sample (\d)", report_html(report).partition('id="checks"')[2]) == ["2", "0", "1"]


def test_a_long_option_is_cut_short():
    report = Report(verdict="off", summary="", backend="tf", options={"metadata": "label," * 9999})
    assert report_html(report).count("label,") == 13


def quantized_files(service):
    artifact = export(lambda x: x @ np.random.default_rng(0).normal(size=(3, 512)).astype(np.float32), X)
    return {"artifact": artifact, "model": service.convert(artifact, quantize="int8_weights", parity="off").content}


def test_a_verified_quantized_model_is_plotted_by_its_noise(page, service):
    files = quantized_files(service)
    report = Report.model_validate_json(service.http.post("/v1/verify?quantize=int8_weights", files=files).content)
    snr = min(output.snr for check in report.checks for output in check.outputs)
    page.set_content(report_html(report))
    expect(page.locator("#outputs")).to_contain_text(f"{snr:.3g} (20 needed)")
    places = page.locator("#outputs circle").evaluate_all("dots => dots.map(dot => parseFloat(dot.getAttribute('cx')))")
    assert max(places) == pytest.approx(100 * (9 - snr / 20) / 9, abs=0.01)


def test_a_quantized_model_that_is_verified_as_a_float_one_is_told_its_mode(service):
    unsaid = service.http.post("/v1/verify?parity=report", files=quantized_files(service)).json()
    assert (unsaid["verdict"], unsaid["culprit"]["cause"], unsaid["culprit"]["op"]) == ("fail", "quantization", None)
    assert "Pass quantize=int8_weights, to have it judged" in unsaid["summary"]


def test_on_a_phone_all_is_legible_and_nothing_is_cut(page):
    page.set_viewport_size(PHONE)
    page.set_content(report_html(report_about("a_long_name_" * 5)))
    page.locator("#deployment summary").click()
    assert min(label.bounding_box()["height"] for label in page.locator("svg text").all()) >= 11
    overflowing = "all => all.filter(x => x.scrollWidth > x.clientWidth).map(x => x.outerHTML)"
    assert page.locator("html, .scroll").evaluate_all(overflowing) == []


@pytest.mark.parametrize("media", ["screen", "print"])
def test_no_box_hides_rows(page, media):
    page.set_viewport_size(PHONE)
    page.emulate_media(media=media)
    page.set_content(report_html(report_of(*(measured() for _ in range(60)))))
    assert page.locator("#checks .scroll").evaluate("box => box.clientHeight === box.scrollHeight")


def test_folded_tables_are_printed(page):
    page.set_content(report_html(report_about("plain")))
    table, is_shown = page.locator("#deployment details table"), "table => table.checkVisibility()"
    assert not table.evaluate(is_shown)
    page.emulate_media(media="print")
    assert table.evaluate(is_shown)


@pytest.mark.parametrize(("verdict", "element"), [("pass", None), ("unverified", "error"), ("off", "skipped")])
def test_a_bare_report_in_every_form(verdict, element):
    report = Report(verdict=verdict, summary="Because.", backend="tf")
    assert "Because." in report_html(report)
    assert evidence(report) == ""
    [test] = ElementTree.fromstring(junit_xml(report).encode()).iter("testcase")
    assert [child.tag for child in test] == ([element] if element else [])


def test_junit_fails_only_what_decides_the_verdict():
    suite = ElementTree.fromstring(junit_xml(report_about("a<b\x1b")).encode()).find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["4", "2", "0", "1"]
    assert suite.find("testcase/failure").get("message") == "a<b\ufffd"


def test_the_terminal_gets_no_control_characters():
    assert "\x1b" not in evidence(report_about("\x1b[2J"))


def test_the_command_line_writes_every_form_though_parity_fails(tmp_path, scaler):
    (tmp_path / "a").write_bytes(scaler.artifact)
    (tmp_path / "s").write_bytes(npz(x=X, expected_y=X))
    result = cli(
        *["convert", "a", "-o", "m", "--samples", "s", "--report-html", "r.html", "--junit-xml", "r.xml"], cwd=tmp_path
    )
    assert result.returncode == 1
    assert "s  check\n  FAIL  y  float32[2, 3]  error " in result.stderr
    assert "Parity fails" in (tmp_path / "r.html").read_text()
    failed = [x.get("name") for x in ElementTree.parse(tmp_path / "r.xml").iterfind(".//testcase[failure]")]
    assert failed[0] == "verdict"
    assert len(failed) >= 3
    assert all("sample 1" in name for name in failed[1:])
