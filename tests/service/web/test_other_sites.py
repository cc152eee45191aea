import pytest


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"], ids=["another port", "another name"])
def test_another_sites_page_can_link_to_the_service_but_not_submit(browser, service, receiver, host):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"http://{host}:{receiver.server_port}/another-site")
        with page.expect_response(f"{service.url}/v1/jobs") as submitted:
            page.evaluate("url => fetch(url, {method: 'POST', mode: 'no-cors', body: 'a'})", f"{service.url}/v1/jobs")
        with page.expect_response(f"{service.url}/") as opened:
            page.evaluate("url => { location.href = url }", service.url)
        assert (submitted.value.status, opened.value.status) == (403, 200)
