import json

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.service.artifacts import Scaler, X, endless, export, npz, with_host_callback
from tests.service.harness import Service, refusal

MARKUP = "<img src=x onerror=alert(1)>"


def upload(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def drop(page, name, content):
    files = page.evaluate_handle(
        """([name, bytes]) => {
            const files = new DataTransfer();
            files.items.add(new File([new Uint8Array(bytes)], name));
            return files;
        }""",
        [name, list(content)],
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": files})


def download(page, text):
    with page.expect_download() as started:
        page.get_by_role("link", name=text).click()
    return started.value.suggested_filename, started.value.path().read_bytes()


def test_from_a_dropped_artifact_to_its_model(page, service, scaler):
    page.goto(service.url)
    drop(page, "scaler.jaxexport", scaler.artifact)
    expect(page.locator("#inspection")).to_contain_text("x float32 [2, 3]")
    page.select_option("[name=numerics]", "strict")
    page.get_by_role("button", name="Convert", exact=True).click()
    expect(page.locator("#job h1")).to_contain_text("Parity passes")
    expect(page.locator("#making")).to_contain_text("numerics strict")
    expect(page.locator("#outputs svg circle.pass")).to_have_count(4)
    name, model = download(page, "Download the model")
    assert name == "scaler.tflite"
    scaler.check(model)

    page.goto(service.url)
    page.locator("#jobs tr", has_text="convert").get_by_role("link", name="scaler.jaxexport").first.click()
    expect(page.locator("#job h1")).to_contain_text("Parity passes")


def test_verifying_a_wrong_model(page, service, scaler):
    page.goto(service.url)
    page.set_input_files("#artifact", upload("a.jaxexport", scaler.artifact))
    page.set_input_files("#model", upload("other.tflite", service.convert(Scaler().artifact, parity="off").content))
    page.set_input_files("[name=samples]", upload("s.npz", npz(x=X)))
    page.get_by_role("button", name="Verify", exact=True).click()
    expect(page.locator("#job h1")).to_contain_text("Parity fails")
    expect(page.locator("#culprit")).to_contain_text("artifacts.py:")
    expect(page.locator("#culprit svg circle.fail")).to_have_count(1)
    with page.expect_download() as started:
        page.get_by_role("link", name="Failing inputs").click()
    np.testing.assert_array_equal(np.load(started.value.path())["x"], X)


def test_refusals_are_shown(page, service, scaler):
    page.goto(service.url)
    drop(page, "model.jaxexport", b"version https://git-lfs.github.com/spec/v1")
    expect(page.locator("#inspection")).to_contain_text("git lfs pull")
    drop(page, "model.jaxexport", with_host_callback())
    expect(page.locator("#inspection")).to_contain_text("A host callback runs Python")
    page.fill("[name=rtol]", "tight")
    page.get_by_role("button", name="Convert", exact=True).click()
    expect(page.get_by_role("alert")).to_contain_text("rtol='tight' is not valid")


def test_watching_and_cancelling_a_job(page, service):
    page.goto(f"{service.url}/#{service.submit(endless(), rtol=0.25)['id']}")
    expect(page.locator(".stages .now")).to_have_text("check")
    expect(page.locator(".stages .done")).to_have_count(5)
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#job")).to_contain_text("The job was cancelled")


def test_names_stay_text(page, service):
    def function(x):
        return x + 1

    function.__name__ = MARKUP
    page.goto(service.url)
    drop(page, f"{MARKUP}.jaxexport", export(function, X))
    expect(page.locator("#inspection h2")).to_contain_text(MARKUP)
    page.get_by_role("button", name="Convert", exact=True).click()
    expect(page.locator("#job h1")).to_contain_text(MARKUP)
    expect(page.locator("#jobs")).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)


@pytest.fixture
def guarded(tmp_path):
    with Service(tmp_path, tokens="open-sesame") as service:
        yield service


def test_with_tokens(page, guarded, scaler, tmp_path):
    page.goto(guarded.url)
    drop(page, "secret.jaxexport", scaler.artifact)
    expect(page.get_by_role("alert")).to_contain_text("tokens")
    page.fill("#token", "open-sesame")
    page.press("#token", "Enter")
    expect(page.locator("#inspection")).to_contain_text("float32")
    page.get_by_role("button", name="Convert", exact=True).click()
    expect(page.locator("#job h1")).to_contain_text("Parity passes")

    page.reload()
    name, model = download(page, "Download the model")
    assert name == "secret.tflite"
    scaler.check(model)
    assert json.loads(download(page, "report.json")[1])["verdict"] == "pass"

    job, anonymous = page.url.partition("#")[2], {"Authorization": ""}
    for path in ("/page/jobs", f"/page/jobs/{job}", f"/v1/jobs/{job}/report.html"):
        refusal(guarded.http.get(path, headers=anonymous), 401, "unauthorized")
    assert "secret" not in guarded.http.get("/", headers=anonymous).text

    (tmp_path / "report.html").write_bytes(download(page, "report.html")[1])
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("section").first).to_contain_text("Parity passes")
    expect(page.locator(".verdict")).to_have_css("border-left-width", "6px")
