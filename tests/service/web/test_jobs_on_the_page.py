"""Work is not lost to the network, a click or a token."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.service.artifacts import X, endless, npz
from tests.service.harness import Service, holding, refusal
from tests.service.web.pages import PHONE, button, download, drop, row


def test_a_double_click_cancels_and_deleting_asks(page, service):
    job, questions = service.submit(endless(), rtol=0.25, filename="loop.jaxexport"), []
    page.goto(f"{service.url}/#{job['id']}")
    expect(page.locator(".stages .now")).to_have_text("check")
    expect(page.locator(".stages .done")).to_have_count(5)
    button(page, "Cancel").dblclick()
    expect(page.locator("#job")).to_contain_text("The job was cancelled")

    page.once("dialog", lambda dialog: (questions.append(dialog.message), dialog.dismiss()))
    button(page, "Delete").click()
    assert "loop.jaxexport" in questions[0]
    assert service.job(job)["status"] == "cancelled"
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").click()
    expect(page.locator("#job")).to_be_empty()
    expect(page.locator("#jobs")).not_to_contain_text("loop.jaxexport")
    refusal(service.http.get(job["links"]["self"]), 404, "not_found")


def test_a_job_that_ends_while_the_network_is_cut_survives_cancel(page, service, scaler):
    job, child = service.submit_and_hold(scaler.artifact)
    page.goto(f"{service.url}/#{job['id']}")
    expect(button(page, "Cancel")).to_be_visible()
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("keeps trying")
    child.resume()
    service.finish(job)
    button(page, "Cancel").click()
    with page.expect_response("**/cancel"):
        page.context.set_offline(False)
    expect(page.locator("#job h1")).to_contain_text("Parity is off")
    expect(page.get_by_role("alert")).to_be_hidden()
    scaler.check(download(page, "Download model.tflite")[1])


def test_an_upload_that_breaks_off_is_sent_again_and_progress_is_in_view(page, service, scaler):
    page.set_viewport_size(PHONE)
    page.goto(service.url)
    page.route("**/v1/jobs?kind=inspect", lambda route: route.abort("connectionreset"), times=3)
    drop(page, {"f": scaler.artifact})
    expect(row(page, "f")).to_contain_text("The upload broke off 3 times")
    button(page, "Try again").click()
    expect(row(page, "f")).to_contain_text("float32")
    page.route("**/v1/jobs?kind=convert", lambda route: route.abort("connectionreset"), times=1)
    with holding():
        button(page, "Convert").dblclick()
        expect(button(page, "Cancel")).to_be_in_viewport(ratio=1)
        child = service.held_child()
    child.resume()
    expect(page.locator("#job h1")).to_contain_text("Parity passes")
    jobs = service.http.get("/v1/jobs?limit=2").json()["jobs"]
    assert [job["kind"] for job in jobs] == ["convert", "inspect"]


def test_an_old_error_goes_and_the_list_keeps_its_page_and_the_focus(page, service, scaler):
    jobs = [service.submit(scaler.artifact, parity="off", filename=f"paged{i}") for i in range(17)]
    service.finish(jobs[0])
    page.goto(f"{service.url}/#{'0' * 32}")
    expect(page.get_by_role("alert")).to_contain_text("There is no job")
    button(page, "Older").press("Enter")
    expect(button(page, "Newest")).to_be_visible()
    assert page.evaluate("Boolean(document.activeElement.closest('#jobs'))")

    link = page.get_by_role("link", name="paged0", exact=True)
    with page.expect_response("**/page/jobs?before=*"):
        link.evaluate("link => link.isOld = true")
        link.press("Enter")
    expect(page.locator("#job h1")).to_contain_text("Parity is off")
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(link).not_to_have_js_property("isOld", True)
    expect(link).to_be_focused()


def test_the_focus_stays_on_cancel_while_the_stages_pass(page, service):
    with holding():
        job = service.submit(endless(), rtol=0.125)
        page.goto(f"{service.url}/#{job['id']}")
        child = service.held_child()
        button(page, "Cancel").focus()
    child.resume()
    expect(page.locator(".stages .now")).to_have_text("check")
    page.keyboard.press("Enter")
    expect(page.locator("#job")).to_contain_text("The job was cancelled")
    expect(page.locator("#job")).to_be_focused()


def test_a_download_warns_of_a_failed_model_and_of_a_job_that_is_gone(page, service, scaler):
    files = {"artifact": ("f.jaxexport", scaler.artifact), "samples": npz(x=X, expected_y=X)}
    job = service.http.post("/v1/jobs?parity=report", files=files).json()
    page.goto(f"{service.url}/#{job['id']}")
    link = page.get_by_role("link", name="Download f.tflite anyway")
    expect(link).to_have_accessible_description(re.compile("does not match JAX.*do not ship"))
    day, time = service.job(job)["expires_at"][:16].split("T")
    expect(page.locator(".expiry")).to_contain_text(f"deleted on {day} at {time} UTC")
    expect(page.locator("#jobs tbody tr").first).to_contain_text(f"{day} {time}")

    service.http.delete(job["links"]["self"]).raise_for_status()
    link.click()
    expect(page.get_by_role("alert")).to_contain_text("f.tflite is gone: its job has been deleted")
    expect(page.locator("#job")).to_be_empty()


@pytest.fixture
def guarded(tmp_path):
    with Service(tmp_path, tokens="open-sesame") as service:
        yield service


def test_with_tokens(page, guarded, scaler, tmp_path):
    downloads = []
    page.goto(guarded.url)
    drop(page, {"secret.jaxexport": scaler.artifact})
    expect(page.get_by_role("alert")).to_contain_text("needs a token")
    page.fill("#token", "open-barley ✓")
    expect(page.get_by_role("alert")).to_contain_text("That token is wrong")
    button(page, "Convert").click()
    expect(page.locator("#token")).to_be_focused()
    expect(page.locator("#job")).to_be_empty()
    expect(page.get_by_text("Uploading")).to_have_count(0)

    # The press takes the focus from the token, and the inspection arrives before the button is let go.
    page.fill("#token", "open-sesame")
    button(page, "Convert").hover()
    with page.expect_response(lambda response: "/page/jobs/" in response.url):
        page.mouse.down()
    page.mouse.up()
    expect(page.locator("#job h1")).to_contain_text("Parity passes")
    expect(row(page, "secret.jaxexport")).to_contain_text("float32")

    page.reload()
    expect(page.locator("#job h1")).to_be_visible()
    page.on("download", lambda started: downloads.append(started.suggested_filename))
    page.fill("#token", "open-barley")
    page.get_by_role("link", name="report.html").click()
    expect(page.locator("#token")).to_be_focused()
    page.fill("#token", "open-sesame")
    page.keyboard.press("Tab")
    _, model = download(page, "Download secret.tflite")
    assert downloads == ["secret.tflite"]
    scaler.check(model)
    assert json.loads(download(page, "report.json")[1])["verdict"] == "pass"

    job, anonymous = page.url.partition("#")[2], {"Authorization": ""}
    for path in ("/page/jobs", f"/page/jobs/{job}", f"/v1/jobs/{job}/report.html"):
        refusal(guarded.http.get(path, headers=anonymous), 401, "unauthorized")
    refusal(guarded.http.post(f"/v1/jobs/{job}/cancel", headers=anonymous), 401, "unauthorized")
    assert "secret" not in guarded.http.get("/", headers=anonymous).text

    (tmp_path / "report.html").write_bytes(download(page, "report.html")[1])
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("section").first).to_contain_text("Parity passes")
    expect(page.locator(".verdict")).to_have_css("border-left-width", "6px")
