"""What a user does on the page."""

from playwright.sync_api import expect

PHONE = {"width": 390, "height": 700}


def drop(page, files):
    transfer = page.evaluate_handle(
        """(files) => {
            const transfer = new DataTransfer();
            for (const [name, bytes] of files) transfer.items.add(new File([new Uint8Array(bytes)], name));
            return transfer;
        }""",
        [[name, list(content)] for name, content in files.items()],
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": transfer})


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def row(page, name):
    return page.locator("#files > li").filter(has=page.get_by_text(name, exact=True))


def choose(page, **options):
    page.get_by_text("More options").click()
    for name, value in options.items():
        control = page.locator(f"[name={name}]")
        (control.select_option if control.evaluate("x => x.matches('select')") else control.fill)(value)


def convert(page, verdict="Parity passes", press="Convert"):
    button(page, press).click()
    expect(page.locator("#job h1")).to_contain_text(verdict)


def download(page, text):
    with page.expect_download() as started:
        page.get_by_role("link", name=text).click()
    return started.value.suggested_filename, started.value.path().read_bytes()
