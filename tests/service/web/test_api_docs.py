def test_the_docs_need_no_other_server_and_their_form_converts(page, service, scaler):
    page.goto(f"{service.url}/docs")
    page.click("[data-path='/v1/convert']")  # Finding by role takes seconds in a page this large.
    page.click("button.try-out__btn")
    artifact = {"name": "a.jaxexport", "mimeType": "application/octet-stream", "buffer": scaler.artifact}
    page.locator("tr[data-property-name=artifact] input[type=file]").set_input_files(artifact)
    with page.expect_response("**/v1/convert*") as answered:
        page.click("button.execute")
    assert answered.value.status == 200
    scaler.check(service.http.get(f"/v1/jobs/{answered.value.headers['x-job-id']}/model").content)
