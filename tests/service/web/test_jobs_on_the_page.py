"""Work is not lost to the network, a click or a token."""

import json

import pytest
from playwright.sync_api import expect

from tests.service.artifacts import endless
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


@pytest.fixture
def guarded(tmp_path):
    with Service(tmp_path, tokens="open-sesame") as service:
        yield service


def test_with_tokens(page, guarded, scaler, tmp_path):
    page.goto(guarded.url)
    drop(page, {"secret.jaxexport": scaler.artifact})
    expect(page.get_by_role("alert")).to_contain_text("needs a token")
    page.fill("#token", "open-barley ✓")
    expect(page.get_by_role("alert")).to_contain_text("That token is wrong")

    # The press takes the focus from the token, and the inspection arrives before the button is let go.
    page.fill("#token", "open-sesame")
    button(page, "Convert").hover()
    with page.expect_response(lambda response: "/page/jobs/" in response.url):
        page.mouse.down()
    page.mouse.up()
    expect(page.locator("#job h1")).to_contain_text("Parity passes")
    expect(row(page, "secret.jaxexport")).to_contain_text("float32")

    page.reload()
    name, model = download(page, "Download secret.tflite")
    assert name == "secret.tflite"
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
