"""Reports and refusals name the user's files."""

import hashlib
from datetime import UTC, datetime
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import expect

from jax2tflite.reports.html import report_html
from jax2tflite.reports.junit import junit_xml
from jax2tflite.reports.text import evidence
from jax2tflite.schemas.report import Report
from tests.service.artifacts import X, affine, npz
from tests.service.harness import refusal


def recorded(report):
    return [(x.part, x.name, x.size, x.sha256) for x in report.files]


def described(files):
    return [(part, name, len(data), hashlib.sha256(data).hexdigest()) for part, (name, data) in files.items()]


def test_a_report_has_each_requests_own_names_with_digests_and_a_date(service, scaler, page):
    started, samples = datetime.now(UTC).replace(microsecond=0), npz(x=X)
    for name in ("first", "second"):
        files = {"artifact": ("f.jaxexport", scaler.artifact), "samples": (f"{name}.npz", samples)}
        response = service.http.post("/v1/convert", files=files).raise_for_status()
        job = service.http.get(f"/v1/jobs/{response.headers['X-Job-Id']}").json()
        report = Report.model_validate_json(service.http.get(job["links"]["report"]).content)
        assert recorded(report) == described({"model": ("f.tflite", response.content), **files})
    assert job["cached"]
    assert started <= report.created_at <= datetime.now(UTC)

    for name in ("old.tflite", "release.tflite"):
        files["model"] = (name, response.content)
        report = Report.model_validate_json(service.http.post("/v1/verify", files=files).content)
        assert recorded(report) == described(files)
    digest = hashlib.sha256(response.content).hexdigest()
    page.set_content(report_html(report))
    expect(page.locator(".verdict")).to_contain_text(
        f"Checked release.tflite (SHA-256 {digest[:12]}…) on {report.created_at:%Y-%m-%d}"
    )
    expect(page.locator("#making tr", has_text="second.npz")).to_contain_text("sample 1")
    expect(page.locator("#making")).to_contain_text(digest)
    assert f"release.tflite, SHA-256 {digest}" in evidence(report)
    found = ElementTree.fromstring(junit_xml(report).encode()).find(".//property[@name='model: release.tflite']")
    assert found.get("value") == f"sha256:{digest}"


@pytest.mark.parametrize(
    ("part", "content", "message"),
    [
        ("samples", npz(x=X.T), "{} does not fit the artifact."),
        ("samples", b"notes", "{} is not a readable .npz"),
        ("weights", b"notes", "{}: The weights are not a readable"),
        (
            "weights",
            npz(**{"params/scale": np.ones(1)}),
            "Several files of weights hold params/scale: good.npz and {}.",
        ),
        ("artifact", b"notes", "{}: "),
    ],
    ids=["shape", "not samples", "not weights", "shards", "artifact"],
)
def test_a_refusal_names_the_file_as_each_request_called_it(service, part, content, message):
    artifact, weights, _ = affine()
    good = [
        ("artifact", ("f.jaxexport", artifact)),
        ("weights", ("good.npz", weights)),
        ("samples", ("s.npz", npz(x=X))),
    ]
    for name in ("bad.bin", "bad.v2"):
        response = service.http.post("/v1/convert", files=[*good, (part, (name, content))])
        refusal(response, 400, f"invalid_{part}")
        assert response.json()["detail"].startswith(message.format(name))
        assert response.json()["files"][-1] == name
