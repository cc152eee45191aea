import hashlib
import io
import pickle
import subprocess
from urllib.parse import quote

import jax
import numpy as np
import pytest

from jax2tflite.schemas.options import Options
from tests.service.artifacts import Scaler, X, affine, npz, run, with_host_callback
from tests.service.harness import refusal


def post(service, route, *parts, **fields):
    return service.http.post(route, files=list(parts), data=fields)


@pytest.mark.parametrize("backend", ["direct", "tf"])
def test_a_body_comes_back_as_a_checked_model(service, scaler, backend):
    response = service.convert(scaler.artifact, backend=backend)
    assert (response.status_code, response.headers["X-Parity"]) == (200, "pass"), response.text
    assert response.headers["ETag"] == f'"{hashlib.sha256(response.content).hexdigest()}"'
    scaler.check(response.content)
    report = service.http.get(f"/v1/jobs/{response.headers['X-Job-Id']}/report").json()
    assert (report["verdict"], report["backend"]) == ("pass", backend)
    page = service.http.get(f"/v1/jobs/{response.headers['X-Job-Id']}/report.html")
    assert page.headers["ETag"] == f'"{hashlib.sha256(page.content).hexdigest()}"'


def test_curl_works_as_documented_and_its_common_mistake_is_named(service, scaler, tmp_path):
    (tmp_path / "model.jaxexport").write_bytes(scaler.artifact)

    def curl(flag):
        command = ["curl", "--fail-with-body", flag, "@model.jaxexport", "-o", "out", f"{service.url}/v1/convert"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True).returncode, (tmp_path / "out").read_bytes()

    status, model = curl("--data-binary")
    assert status == 0
    scaler.check(model)
    status, problem = curl("-d")
    assert status == 22
    assert b"--data-binary" in problem


def test_several_artifacts_give_a_signature_each(service):
    first, second = Scaler(), Scaler()
    parts = ("artifact", ("prefill.jaxexport", first.artifact)), ("artifact", ("in/decode.jaxexport", second.artifact))
    model = post(service, "/v1/convert", *parts, parity="off").raise_for_status().content
    first.check(model, "prefill")
    second.check(model, "decode")


def test_weights_become_constants(service):
    artifact, weights, want = affine()
    response = post(service, "/v1/convert", ("artifact", artifact), ("weights", weights), ("samples", npz(x=X)))
    np.testing.assert_array_equal(run(response.raise_for_status().content, x=X)["y"], want)


def test_samples_work_as_numpy_saves_them(service, scaler):
    samples = [npz(x=X.astype(np.float64)), npz(np.savez_compressed, arr_0=np.asfortranarray(X))]
    response = post(service, "/v1/convert", ("artifact", scaler.artifact), *(("samples", file) for file in samples))
    assert response.headers["X-Parity"] == "pass", response.text


@pytest.mark.parametrize(
    "sample", [npz(x=X.T), npz(x=np.array([{}], object)), b"x,y\n1,2\n"], ids=["shape", "pickle", "csv"]
)
def test_bad_samples_are_refused(service, scaler, sample):
    refusal(post(service, "/v1/convert", ("artifact", scaler.artifact), ("samples", sample)), 400, "invalid_samples")


def test_a_parity_failure_stops_the_request_and_links_the_evidence(service, scaler):
    parts = ("artifact", scaler.artifact), ("samples", npz(x=X, expected_y=X))
    response = post(service, "/v1/convert", *parts)
    refusal(response, 422, "parity_failed")
    assert response.headers["X-Parity"] == "fail"
    found = {name: service.http.get(link) for name, link in response.json()["links"].items()}
    assert found["report"].json()["verdict"] == "fail"
    scaler.check(found["model"].content)
    np.testing.assert_array_equal(np.load(io.BytesIO(found["failing_inputs"].content))["x"], X)

    response = post(service, "/v1/convert", *parts, parity="report")
    assert (response.status_code, response.headers["X-Parity"]) == (200, "fail")


def test_inspect(service, scaler):
    found = service.http.post("/v1/inspect", content=scaler.artifact).json()
    assert [(tensor["name"], tensor["shape"]) for tensor in found["inputs"]] == [("x", [2, 3])]
    assert found["obstacles"] == []
    found = service.http.post("/v1/inspect?roles=y=logits", content=scaler.artifact).json()
    assert [tensor["role"] for tensor in found["inputs"] + found["outputs"]] == ["data", "logits"]
    assert service.http.post("/v1/inspect", content=with_host_callback()).json()["obstacles"]


def test_verify_tells_the_right_model_from_another(service, scaler):
    right, wrong = (service.convert(each.artifact, parity="off").content for each in (scaler, Scaler()))
    assert post(service, "/v1/verify", ("artifact", scaler.artifact), ("model", right)).json()["verdict"] == "pass"
    refusal(post(service, "/v1/verify", ("artifact", scaler.artifact), ("model", wrong)), 422, "parity_failed")
    assert "`model`" in refusal(post(service, "/v1/verify", ("artifact", scaler.artifact)), 400, "invalid_option")


def test_a_host_callback_is_unsupported(service):
    response = service.convert(with_host_callback())
    assert "callback" in refusal(response, 422, "unsupported")
    assert response.json()["obstacles"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda artifact: b"", "empty"),
        (lambda artifact: artifact[: len(artifact) // 2], "truncated"),
        (lambda artifact: jax.export.deserialize(bytearray(artifact)).mlir_module().encode(), "text"),
        (lambda artifact: pickle.dumps(artifact), "pickle"),
        (
            lambda artifact: b"version https://git-lfs.github.com/spec/v1\noid sha256:" + 64 * b"0" + b"\nsize 9\n",
            "LFS",
        ),
    ],
    ids=["empty", "truncated", "text", "pickle", "lfs"],
)
def test_what_is_not_an_artifact_is_named(service, scaler, spoil, cause):
    assert cause in refusal(service.convert(spoil(scaler.artifact)), 400, "invalid_artifact")


def test_a_model_sent_as_the_artifact_is_named(service, scaler):
    model = service.convert(scaler.artifact, parity="off").content
    assert "tflite" in refusal(service.convert(model), 400, "invalid_artifact").lower()


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("bakend=tf", "There is no option 'bakend'"),
        ("backend=onnx", "'tf' or 'direct'"),
        ("rtol=nan", "finite"),
        ("parity=off&parity=report", "twice"),
    ],
)
def test_bad_options_are_named(service, query, cause):
    assert cause in refusal(service.http.post(f"/v1/convert?{query}", content=b"x"), 400, "invalid_option")


@pytest.mark.parametrize(
    ("parts", "code", "cause"),
    [
        ([("samples", b"x")], "invalid_artifact", "no artifact"),
        ([("file", b"x")], "invalid_option", "artifact, samples, weights"),
        ([("artifact", ("a/m.jaxexport", b"x")), ("artifact", ("b/m.bin", b"y"))], "invalid_artifact", "distinct"),
    ],
)
def test_bad_forms_are_named(service, parts, code, cause):
    assert cause in refusal(post(service, "/v1/convert", *parts), 400, code)


def form(service, *parts, end=b"--B--\r\n"):
    body = b"".join(b"--B\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n" % part for part in parts) + end
    return service.http.post("/v1/convert", content=body, headers={"Content-Type": "multipart/form-data; boundary=B"})


def test_a_browsers_untouched_fields_are_ignored(service, scaler):
    untouched = (b'name="samples"; filename=""', b""), (b'name="rtol"', b""), (b'name="parity"', b"off")
    scaler.check(form(service, (b'name="artifact"', scaler.artifact), *untouched).raise_for_status().content)


def test_a_form_cut_short_is_not_converted(service, scaler):
    response = form(service, (b'name="artifact"; filename="a"', scaler.artifact), end=b"")
    assert "cut short" in refusal(response, 400, "invalid_artifact")


def test_a_files_name_stays_text(service, scaler):
    response = form(service, ('name="artifact"; filename="../modèle; a.jaxexport"'.encode(), scaler.artifact))
    assert response.headers["Content-Disposition"].endswith("filename*=UTF-8''mod%C3%A8le%3B%20a.tflite")
    assert not list(service.data.rglob("mod*le*"))


def test_the_schema_has_every_option(service):
    operation = service.http.get("/openapi.json").json()["paths"]["/v1/convert"]["post"]
    names = {parameter["name"] for parameter in operation["parameters"]}
    assert names == {*Options.model_fields, "callback_url", "filename"}
    assert service.http.get("/docs").status_code == 200


def test_the_api_process_has_no_compiler_loaded(service, scaler):
    service.convert(scaler.artifact, parity="off").raise_for_status()
    libraries = " ".join(region.path for region in service.process.memory_maps())
    assert "obstore" in libraries
    assert not [name for name in ("jaxlib", "tensorflow", "numpy", "litert") if f"site-packages/{name}" in libraries]


@pytest.mark.parametrize("where", ["query", "form"])
def test_text_is_utf_8_with_or_without_a_byte_order_mark(service, scaler, where):
    def convert(encoding):
        metadata = '{"labels": "café"}'.encode(encoding)
        query, fields = (f"&metadata={quote(metadata)}", {}) if where == "query" else ("", {"metadata": metadata})
        return service.http.post(f"/v1/convert?parity=off{query}", files={"artifact": scaler.artifact, **fields})

    assert "café".encode() in convert("utf-8-sig").raise_for_status().content
    for encoding in ("cp1252", "utf-16"):
        assert "`metadata` is not text in UTF-8" in refusal(convert(encoding), 400, "invalid_option")


def test_the_gate_and_compare(service, scaler):
    old = service.convert(scaler.artifact, parity="off").content
    files = {"artifact": Scaler().artifact, "baseline": old, "samples": npz(x=X)}
    failed = service.http.post("/v1/convert?parity=off&max_drift=0", files=files)
    assert (failed.status_code, failed.json()["code"]) == (422, "gate_failed")
    new = service.http.get(failed.json()["links"]["model"]).content
    [drift] = service.http.get(failed.json()["links"]["report"]).json()["baseline"]["outputs"]

    found = service.http.post("/v1/compare", files={"baseline": old, "model": new, "samples": npz(x=X)}).json()
    assert found["outputs"] == [drift] and drift["drift"] > 0
    assert service.http.post("/v1/inspect", content=new).json()["model"] == found["new"]
    lone = service.http.post("/v1/compare", files={"model": new}, headers={"Accept": "text/plain"})
    assert (lone.status_code, lone.text.split(":")[0]) == (400, "invalid_option")
