def test_the_docs_need_no_other_server_and_their_form_converts(page, service, scaler):
    page.goto(f"{service.url}/docs")
    page.get_by_role("link", name="/v1/convert", exact=True).click()
    page.get_by_role("button", name="Try it out").click()
    artifact = {"name": "a.jaxexport", "mimeType": "application/octet-stream", "buffer": scaler.artifact}
    page.locator("tr[data-property-name=artifact] input[type=file]").set_input_files(artifact)
    with page.expect_response("**/v1/convert*") as answered:
        page.get_by_role("button", name="Execute").click()
    assert answered.value.status == 200
    scaler.check(service.http.get(f"/v1/jobs/{answered.value.headers['x-job-id']}/model").content)
