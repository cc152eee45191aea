"""The hook, called by a real `mlflow server` and watched through MLflow's own registry.client."""

import base64
import json
import time
import uuid

import httpx
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import serialization

from jax2tflite.schemas.registry import ModelVersion
from jax2tflite.service.hooks import handlers
from jax2tflite.service.hooks.mlflow import FETCH, fetch
from jax2tflite.service.hooks.mlflow_client import connect
from jax2tflite.service.hooks.signing import sign
from jax2tflite.service.jobs.outbox import OutboxTask, attempt
from jax2tflite.service.node import Node
from jax2tflite.service.settings import Settings
from tests.emitter.language import tiny
from tests.service.artifacts import TEXT_FILES, Scaler, X, affine, assert_has_text_files, npz, run, text_classifier
from tests.service.harness import holding, refusal, until
from tests.service.hooks.registry import SECRET, of_variant, running, write
from tests.service.jobs.nodes import copy_version_1


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with running(tmp_path_factory.mktemp("mlflow"), mlflow_catch_up_seconds=3600) as registry:
        registry.hook_up()
        yield registry


def deliver(service, version, *, delivery=None, secret=SECRET, age=0):
    body = json.dumps({"entity": "model_version", "action": "created", "data": version}).encode()
    delivery, timestamp = delivery or str(uuid.uuid4()), str(int(time.time() - age))
    signature = sign(secret.encode(), delivery, timestamp, body)
    headers = {"X-MLflow-Delivery-Id": delivery, "X-MLflow-Timestamp": timestamp, "X-MLflow-Signature": signature}
    return service.http.post("/v1/hooks/mlflow", content=body, headers=headers)


def test_a_new_version_gets_its_model_report_and_verdict(registry):
    artifact, weights, want = affine()
    files = {"my model.jaxexport": artifact, "weights.npz": weights, "samples.npz": npz(x=X), "notes.txt": b"hi"}
    result = registry.result(registry.register(files, numerics="strict"))
    assert (result["status"], result["verdict"]) == ("succeeded", "pass"), result
    np.testing.assert_array_equal(run(registry.download(result), x=X)["y"], want)
    assert json.loads(registry.download(result, "report"))["verdict"] == "pass"
    logged = registry.client.get_run(result["run_id"])
    assert (logged.info.status, logged.data.params["numerics"]) == ("FINISHED", "strict")
    assert logged.data.params["inputs"] == "my model.jaxexport, samples.npz, weights.npz"
    metrics = logged.data.metrics
    assert metrics["size_bytes"] == len(registry.download(result)) and metrics["latency_ms"] > 0
    assert (metrics["max_abs_error"], logged.data.tags["jax2tflite.model"]) == (0, "a model")
    page = registry.download(result, "report_html").decode()
    assert "<html" in page and "model.tflite" in page


PARAMS = {"scale": np.float32([1, 2, 3]), "shift": np.float32([4, 5, 6])}
SAFETENSORS = safetensors.numpy.save(PARAMS)


def orbax(folder):
    ocp.PyTreeCheckpointer().save(folder / "run/7", PARAMS)
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def shards(_):
    listing = json.dumps({"weight_map": {key: f"{key}.safetensors" for key in PARAMS}}).encode("utf-8-sig")
    files = {f"{key}.safetensors": safetensors.numpy.save({key: x}) for key, x in PARAMS.items()}
    return {**files, "net.safetensors.index.json": listing}


@pytest.mark.parametrize(
    ("checkpoint", "tags"),
    [
        (lambda _: {"params.safetensors": SAFETENSORS, "._model.jaxexport": b"", "._params.safetensors": b""}, {}),
        (lambda _: {"saved/checkpoint_100": serialization.to_bytes(PARAMS)}, {}),
        (lambda _: {"run7.NPZ": affine()[1]}, {}),
        (orbax, {}),
        (shards, {}),
        (lambda _: {"a.safetensors": b"", "b.safetensors": SAFETENSORS}, {"weights": "b.safetensors"}),
    ],
)
def test_no_checkpoint_is_ignored(registry, tmp_path, checkpoint, tags):
    artifact, _, want = affine()
    files = {"model.jaxexport": artifact, **checkpoint(tmp_path)}
    result = registry.result(registry.register(files, parity="off", **tags))
    np.testing.assert_array_equal(run(registry.download(result), x=X)["y"], want)
    assert "Bound as weights: `params`" in result["summary"]


@pytest.mark.parametrize(
    "files", [{"params.pkl": b""}, {"held.npz": npz(x=X)}, {"a.safetensors": SAFETENSORS, "b.msgpack": b""}]
)
def test_an_ambiguous_file_is_named(registry, files):
    result = registry.result(registry.register({"model.jaxexport": affine()[0], **files}))
    assert (result["code"], ", ".join(files) in result["error"]) == ("invalid_weights", True), result


def test_a_run_names_its_logged_model(registry, scaler, tmp_path):
    run_id = registry.client.create_run(registry.experiment).info.run_id
    write(tmp_path, {"a.jaxexport": scaler.artifact})
    logged = registry.client.create_logged_model(registry.experiment, "my net", source_run_id=run_id)
    registry.client.log_model_artifacts(logged.model_id, tmp_path)
    found, missing = (
        registry.client.create_model_version("a model", f"runs:/{run_id}/{name}", run_id, {"jax2tflite.parity": "off"})
        for name in ("my net", "another")
    )
    scaler.check(registry.download(registry.result(found)))
    assert "MLflow has no files at" in registry.result(missing)["error"]


def test_a_chat_model_takes_the_tokenizer_beside_it(registry, tmp_path):
    files = {f"tokenizer/{x.name}": x.read_bytes() for x in tiny.write_tokenizer(tmp_path).iterdir()}
    files |= {"step.jaxexport": tiny.usual(), "samples.txt": tiny.TEXT.encode(), "merges.txt": b""}
    result = registry.result(registry.register(files, format="litertlm", backend="direct", parity="off"))
    assert result["model_uri"].endswith(".litertlm") and registry.download(result).startswith(b"LITERTLM")
    inputs = registry.client.get_run(result["run_id"]).data.params["inputs"]
    assert inputs == "step.jaxexport, samples.txt, tokenizer.json, tokenizer_config.json"


def test_a_task_takes_the_class_names_and_the_vocabulary_beside_it(registry):
    files = {"a.jaxexport": text_classifier(), **TEXT_FILES, "config.json": b"{}", "notes.txt": b""}
    result = registry.result(registry.register(files, task="text_classification", backend="direct", parity="off"))
    assert_has_text_files(registry.download(result))


def test_a_logged_model_with_several_artifacts(registry, tmp_path):
    first, second = Scaler(), Scaler()
    write(tmp_path, {"extra/first.jaxexport": first.artifact, "extra/second.jaxexport": second.artifact})
    logged = registry.client.create_logged_model("0")
    registry.client.log_model_artifacts(logged.model_id, tmp_path)
    version = registry.client.create_model_version(
        "a model", logged.model_uri, model_id=logged.model_id, tags={"jax2tflite.parity": "off"}
    )
    model = registry.download(registry.result(version))
    first.check(model, "first")
    second.check(model, "second")


def test_a_source_that_is_the_artifact_itself_takes_the_checkpoint_beside_it(registry, scaler):
    artifact, weights, want = affine()
    source, files = "{artifacts}/export/a.jaxexport", {"a.jaxexport": artifact, "weights.npz": weights}
    result = registry.result(registry.register(files, source, parity="off"))
    np.testing.assert_array_equal(run(registry.download(result), x=X)["y"], want)

    shared = registry.register({**files, "a.jaxexport": scaler.artifact, "b.jaxexport": artifact}, source, parity="off")
    assert "weights.npz beside it may be that of b.jaxexport" in registry.result(shared)["error"]
    scaler.check(registry.download(registry.retry(shared, weights="none")))
    in_a_project = registry.register({**files, "jax2tflite.toml": b""}, source)
    assert "register the folder" in registry.result(in_a_project)["error"]


def test_the_registered_model_gives_default_options(registry, scaler):
    model = registry.new_model(parity="off", numerics="strict", quantize="float16", min_snr="20", metadata='{"a": "b"}')
    version = registry.register({"a.jaxexport": scaler.artifact}, model=model, quantize="none", metadata="")
    options = registry.logged(registry.result(version)).params
    assert (options["numerics"], options["quantize"]) == ("strict", "none")
    assert options.keys().isdisjoint({"min_snr", "metadata"})

    assert "`min_snr` has no effect" in registry.retry(version, min_snr="30")["error"]
    registry.client.set_registered_model_tag(model, "jax2tflite.quantise", "int8")
    assert "registered model's tag jax2tflite.quantise" in registry.retry(version)["error"]


def test_a_version_is_held_to_the_one_under_an_alias(registry):
    model, artifact = registry.new_model(baseline="@champion", max_drift="0.1", parity="off"), affine()[0]

    def trained(factor):
        weights = safetensors.numpy.save({name: factor * x for name, x in PARAMS.items()})
        files = {"a.jaxexport": artifact, "weights.safetensors": weights, "samples.npz": npz(x=X)}
        return registry.register(files, model=model)

    first = registry.result(trained(1))
    assert (first["status"], first["baseline"]) == ("succeeded", "none, since no version is @champion yet")
    registry.client.set_registered_model_alias(model, "champion", "1")
    near = registry.result(trained(1.01))
    assert (near["status"], near["baseline"]) == ("succeeded", "version 1 (@champion)")
    assert 0.005 < registry.logged(near).metrics["drift"] < 0.02

    far = registry.result(drifted := trained(2))
    assert (far["code"], "max_drift" in far["error"], "model_uri" in far) == ("gate_failed", True, False)
    assert registry.logged(far).metrics.keys() >= {"size_bytes", "size_ratio", "slowdown", "drift"}
    assert "only aliases are champion" in registry.retry(drifted, baseline="champoin")["error"]
    registry.client.set_registered_model_alias(model, "broken", drifted.version)
    assert (
        "has no converted model"
        in registry.retry(registry.client.get_model_version(model, "2"), baseline="broken")["error"]
    )
    accepted = registry.retry(drifted, baseline="none")
    assert (accepted["status"], "error" in accepted, "model_uri" in accepted) == ("succeeded", False, True)


PROJECT = b"""
parity = "off"
[models.net]
artifacts = "export/*.jaxexport"
weights = "saved"
samples = "**/samples-?.npz"
baseline = "released"
max_drift = 0.1
[models.net.variants.float]
[models.net.variants."half.1"]
quantize = "float16"
quantize_recipe = "recipe.json"
"""


def test_each_variant_of_a_project_is_made_and_held_to_its_own_baseline(registry, tmp_path):
    artifact, _, want = affine()
    files = {"export/a.jaxexport": artifact, "export/._a.jaxexport": b"", "recipe.json": b"{}"}
    files |= {f"saved/{name}": content for name, content in orbax(tmp_path).items()}
    files |= {"data/new/samples-1.npz": npz(x=X), "jax2tflite.toml": PROJECT, "code/jax2tflite.toml": b"unrelated"}
    model = registry.new_model(baseline="champion", quantize="int8", min_snr="20")
    first = registry.register(files, model=model, numerics="strict")
    result = registry.result(first)
    assert (result["summary"], result["variants"]) == ("2 succeeded", "net/float,net/half.1"), result
    by_default, half = (registry.logged(of_variant(result, name)).params for name in ("net/float", "net/half.1"))
    assert (by_default["quantize"], half["quantize"], half["numerics"]) == ("int8", "float16", "strict")
    assert (half["inputs"], half["quantize_recipe"]) == ("a.jaxexport, samples-1.npz, 7", "{}")
    assert result["net/half.1.model_uri"].endswith("/net-half.1.tflite")
    np.testing.assert_array_equal(run(registry.download(of_variant(result, "net/half.1")), x=X)["y"], want)

    registry.client.set_registered_model_alias(model, "champion", first.version)
    files["jax2tflite.toml"] = PROJECT.replace(b"variants.float]", b"variants.tiny]\nmax_size = 10")
    result = registry.result(registry.register(files, model=model, **{"result.gone.status": "succeeded"}))
    assert (result["status"], result["summary"], result["code"]) == ("failed", "1 failed, 1 succeeded", "gate_failed")
    assert result["error"].startswith("net/tiny: ") and "gone.status" not in result
    assert result["net/tiny.baseline"] == "none, since version 1 (@champion) has no variant net/tiny"
    assert registry.logged(of_variant(result, "net/half.1")).metrics["drift"] == 0


def test_a_project_reads_only_the_files_of_its_version(registry, scaler):
    mistakes = {
        "up": ('artifacts = "../../other/a.jaxexport"', ":3: models.up.artifacts: ../../other/a.jaxexport is outside"),
        "absolute": ('samples = "/in/samples.npz"', "is outside the model version"),
        "pattern": ('samples = "*/../../../*.npz"', "is outside the model version"),
        "recipe": ('quantize = "float16"\nquantize_recipe = "../../r.json"', "is outside the model version"),
        "absent": ('baseline = "released"', "has no in/released. Log it before you register the version, or set"),
        "stray": ('artifacts = "b/b.jaxexport"', "beside its artifact may be them: params.safetensors"),
    }
    tables = "".join(f"[models.{name}]\n{line}\n" for name, (line, _) in {**mistakes, "good": ("", "")}.items())
    files = {"in/jax2tflite.toml": f'artifacts = "../in/a.jaxexport"\n{tables}'.encode("utf-8-sig")}
    files |= {"in/a.jaxexport": scaler.artifact, "in/b/b.jaxexport": b"", "in/b/params.safetensors": SAFETENSORS}
    result = registry.result(registry.register(files, parity="off"))
    for name, (_, said) in mistakes.items():
        assert said in result[f"{name}.error"]
    scaler.check(registry.download(of_variant(result, "good")))

    misspelt = {"a.jaxexport": b"", "jax2tflite.toml": b'[models.a]\nartifacts = "a.jaxexport"\nquantise = "int8"'}
    assert registry.result(registry.register(misspelt))["error"].startswith("jax2tflite.toml:3: models.a.quantise")


def test_a_retry_supersedes_a_job_that_is_still_running(registry, scaler):
    with holding():
        version = registry.register({"a.jaxexport": scaler.artifact}, parity="off")
        first = registry.service.held_child()
    result = registry.retry(version, numerics="strict")
    finished = len(registry.service.events("job finished"))
    first.resume()
    until(lambda: len(registry.service.events("job finished")) > finished)
    registry.result(registry.register({"a.jaxexport": scaler.artifact}, parity="off"))  # A later outbox task has run.
    assert registry.result(version) == result and registry.logged(result).params["numerics"] == "strict"


def test_a_job_that_the_first_release_left_is_published(registry, tmp_path):
    version = registry.register({"model.pkl": b""})
    settings = Settings(data_dir=copy_version_1(tmp_path), mlflow_url=registry.url, mlflow_secret=SECRET)
    node = Node(settings)
    [job] = node.jobs.page(1, None, "succeeded", ()).jobs
    details = {"name": version.name, "version": version.version, "workspace": None, "inputs": ["a.jaxexport"]}
    handlers(node)["mlflow_publish"](OutboxTask(handler="mlflow_publish", details=details, job=job.id))
    result = registry.result(version)
    np.testing.assert_array_equal(run(registry.download(result), x=X)["y"], 2 * X)
    assert b"<html" in registry.download(result, "report_html") and registry.logged(result).metrics["size_bytes"]
    assert "holds no .jaxexport" in registry.retry(version)["error"]


def test_a_parity_failure_leaves_the_report_and_no_model(registry, scaler):
    result = registry.result(registry.register({"a.jaxexport": scaler.artifact, "samples.npz": npz(x=X, expected_y=X)}))
    assert (result["status"], result["code"], result["verdict"]) == ("failed", "parity_failed", "fail")
    assert ("report_uri" in result, "model_uri" in result) == (True, False)


@pytest.mark.parametrize(("options", "code"), [({}, "invalid_artifact"), ({"bakend": "tf"}, "invalid_option")])
def test_a_refusal_becomes_a_tag(registry, options, code):
    result = registry.result(registry.register({"a.jaxexport": b"spoiled"}, **options, **{"result.verdict": "pass"}))
    assert (result["status"], result["code"], "verdict" in result) == ("failed", code, False)


def test_files_that_mlflow_does_not_serve_are_not_read(registry, tmp_path):
    info = registry.client.create_run(registry.client.create_experiment("on disk", tmp_path.as_uri())).info
    registry.client.log_text(info.run_id, "on the service's own disk", "a.jaxexport")
    version = registry.client.create_model_version("a model", info.artifact_uri, info.run_id)
    assert "only what its MLflow server serves" in registry.result(version)["error"]


def test_repeats_pings_and_other_models_start_no_job(registry, scaler):
    unrelated = registry.register({"model.pkl": b"x"})
    assert registry.client.test_webhook(registry.client.list_webhooks()[0].webhook_id).success
    until(lambda: registry.service.events("model version ignored"))
    assert not registry.client.get_model_version(unrelated.name, unrelated.version).tags

    version = registry.register({"a.jaxexport": scaler.artifact}, parity="off")
    job = registry.result(version)["job_id"]
    before = len(registry.service.events("job accepted"))
    for _ in range(3):
        assert (
            deliver(registry.service, {"name": version.name, "version": version.version}, delivery="once").status_code
            == 202
        )
    until(lambda: registry.result(version)["job_id"] != job)
    assert len(registry.service.events("job accepted")) == before + 1


def test_results_go_on_after_their_experiment_is_deleted(registry, scaler):
    def publish():
        result = registry.result(registry.register({"a.jaxexport": scaler.artifact}, parity="off"))
        scaler.check(registry.download(result))
        return registry.client.get_run(result["run_id"]).info.experiment_id

    registry.client.delete_experiment(deleted := publish())
    assert publish() == publish() != deleted


def test_what_is_registered_during_an_outage_is_converted_once(registry):
    service, missed, later = registry.service, Scaler(), Scaler()
    before = registry.result(retried := registry.register({"a.jaxexport": Scaler().artifact}, parity="off"))
    service.process.terminate()
    service.process.wait()
    version = registry.register({"a.jaxexport": missed.artifact}, parity="off")
    registry.client.set_model_version_tag(retried.name, retried.version, "jax2tflite.retry", "yes")
    until(lambda: "Failed to send webhook" in registry.server.log.read_text())
    service.start()
    missed.check(registry.download(registry.result(version)))
    assert registry.result(retried)["job_id"] != before["job_id"]

    deliver(service, {"name": version.name, "version": version.version}).raise_for_status()
    later.check(registry.download(registry.result(registry.register({"a.jaxexport": later.artifact}, parity="off"))))
    assert len(service.events("job accepted")) == 3


def test_the_last_try_leaves_its_reason(registry, scaler, tmp_path):
    version = registry.register({"a.jaxexport": scaler.artifact}, parity="off")
    registry.result(version)
    node = Node(Settings(data_dir=tmp_path, mlflow_url=registry.url, mlflow_secret=SECRET))
    (tmp_path / "files/v1").write_text("where the store needs a folder")
    task = OutboxTask(handler=FETCH, details={"name": version.name, "version": version.version})
    with pytest.raises(OSError):
        fetch(node, task)
    attempt(node.database, handlers(node), "a task", task, tries=11)
    result = registry.result(version)
    assert (result["status"], result["code"], "model_uri" in result) == ("failed", "unavailable", False)


def test_only_a_fresh_signed_event_is_taken(registry, service):
    version = {"name": "a model", "version": "1"}
    assert "signature" in refusal(deliver(registry.service, version, secret="another"), 401, "unauthorized")
    assert "clocks" in refusal(deliver(registry.service, version, age=600), 401, "unauthorized")
    refusal(registry.service.http.post("/v1/hooks/mlflow", content=b"{}"), 401, "unauthorized")
    refusal(deliver(registry.service, {}), 400, "invalid_event")
    refusal(deliver(service, version), 404, "not_found")


def test_a_password_is_sent_to_mlflow_and_kept_out_of_errors(receiver):
    route = "/prefix/api/2.0/mlflow/model-versions/get"
    receiver.statuses[route] = [500]
    settings = Settings(mlflow_url=f"http://me:hush@127.0.0.1:{receiver.server_port}/prefix", mlflow_secret=SECRET)
    with connect(settings, ModelVersion(name="a", version="1")) as mlflow, pytest.raises(httpx.HTTPError) as error:
        mlflow.tags()
    [(headers, _)] = receiver.requests[route]
    assert headers["Authorization"] == f"Basic {base64.b64encode(b'me:hush').decode()}"
    assert "hush" not in repr(error.value)
