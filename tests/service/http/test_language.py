"""A chat model over HTTP."""

import json

from tests.emitter.language import tiny
from tests.service.harness import refusal


def test_a_tokenizer_comes_as_parts(service, tmp_path):
    files = [("tokenizer", (x.name, x.read_bytes())) for x in sorted(tiny.write_tokenizer(tmp_path).iterdir())]
    parts = [("artifact", tiny.usual()), ("samples", ("a.txt", tiny.TEXT.encode()))]

    def post(*tokenizer, **options):
        fields = {"format": "litertlm", "backend": "direct", **options}
        return service.http.post("/v1/convert", files=[*parts, *tokenizer], data=fields)

    response = post(*files)
    assert response.content.startswith(b"LITERTLM") and response.headers["X-Parity"] == "pass", response.text
    links = service.http.get(f"/v1/jobs/{response.headers['X-Job-Id']}").json()["links"]
    language = service.http.get(links["report"]).json()["language"]
    assert language["answers"]["jax"] == language["answers"]["litert_lm"]
    assert "Perplexity in LiteRT-LM" in service.http.get(f"{links['report']}.html").text

    refusal(post(), 400, "invalid_tokenizer")
    refusal(post(*files, ("tokenizer", ("../vocab.json", json.dumps({}).encode()))), 400, "invalid_tokenizer")
    refusal(post(*files, format="tflite"), 400, "invalid_option")
