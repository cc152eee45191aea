import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.service.harness import TIMEOUT, needs

_QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic")


@pytest.fixture(scope="module")
def gpu_flags():
    return ["--disable-gpu"]


@pytest.fixture(scope="module")
def browser(gpu_flags):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    needs(chromium, "Chromium on PATH")
    expect.set_options(timeout=TIMEOUT * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*gpu_flags, *_QUIET])


@pytest.fixture
def page(browser):
    """It must throw nothing, break no policy, and ask no other server for anything."""
    faults = []
    with browser.new_context(viewport={"width": 1100, "height": 900}) as context:
        page = context.new_page()
        page.set_default_timeout(TIMEOUT * 1000)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on(
            "request",
            lambda request: "//127.0.0.1:" in request.url or request.url[:5] == "file:" or faults.append(request),
        )
        yield page
    assert not faults
