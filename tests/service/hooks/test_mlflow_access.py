"""The hook on MLflow servers that have workspaces, or users."""

import httpx
import pytest

from tests.service.artifacts import Scaler
from tests.service.harness import until
from tests.service.hooks.registry import running

PASSWORD = "not-a-secret-password"


def test_each_workspace_gets_its_own_results(tmp_path):
    """Both have a version 1 of the same model, and MLflow announces the second in the name of the first."""
    with running(tmp_path, "--enable-workspaces", mlflow_catch_up_seconds=0.5) as registry:
        registry.client.create_workspace("team")
        for workspace in "default", "team":
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("MLFLOW_WORKSPACE", workspace)
                registry.hook_up()
                scaler = Scaler()
                result = registry.result(registry.register({"a.jaxexport": scaler.artifact}, parity="off"))
                scaler.check(registry.download(result))
                assert f"workspaces/{workspace}/" in result["model_uri"]
        assert len(registry.service.events("job accepted")) == 2


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """The tests act as the admin. The service may read anything, and edit the one model."""
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "auth.ini").write_text(
        f"[mlflow]\ndefault_permission = READ\ndatabase_uri = sqlite:///auth.db\nadmin_username = admin\n"
        f"admin_password = {PASSWORD}\nauth_cache_ttl_seconds = 600\n"
    )
    environment = {
        "MLFLOW_AUTH_CONFIG_PATH": str(folder / "auth.ini"),
        "MLFLOW_FLASK_SERVER_SECRET_KEY": PASSWORD,
        "MLFLOW_TRACKING_USERNAME": "admin",
        "MLFLOW_TRACKING_PASSWORD": PASSWORD,
    }
    with running(folder, "--app-name", "basic-auth", environment=environment, user=f"hook:{PASSWORD}") as registry:
        registry.hook_up()
        administer(registry, "2.0/mlflow/users/create", username="hook", password=PASSWORD)
        let_edit(registry, "a model")
        yield registry


def administer(registry, route, **fields):
    httpx.post(f"{registry.url}/api/{route}", json=fields, auth=("admin", PASSWORD)).raise_for_status()


def let_edit(registry, model):
    grant = {"username": "hook", "resource_type": "registered_model", "resource_id": model, "permission": "EDIT"}
    administer(registry, "3.0/mlflow/users/permissions/grant", **grant)


def test_a_user_who_is_no_admin_publishes(guarded, scaler):
    version = guarded.register({"a.jaxexport": scaler.artifact}, parity="off", **{"result.code": "old"})
    scaler.check(guarded.download(result := guarded.result(version)))
    assert result["code"] == ""
    assert guarded.retry(version)["job_id"] != result["job_id"]


def test_what_mlflow_refuses_becomes_a_tag_and_deleting_the_experiment_starts_afresh(guarded, scaler):
    client = guarded.client
    if ours := client.get_experiment_by_name("jax2tflite"):
        client.rename_experiment(ours.experiment_id, "earlier")
    admins = client.create_experiment("jax2tflite")
    result = guarded.result(guarded.register({"a.jaxexport": scaler.artifact}, parity="off"))
    assert (result["status"], result["code"]) == ("failed", "registry_refused")
    assert "runs/create with 403" in result["error"] and "edit the model and the experiment" in result["error"]
    scaler.check(guarded.service.model({"links": {"self": f"/v1/jobs/{result['job_id']}"}}))

    client.delete_experiment(admins)
    result = guarded.result(guarded.register({"a.jaxexport": scaler.artifact}, parity="off"))
    scaler.check(guarded.download(result))
    assert client.get_experiment(client.get_run(result["run_id"]).info.experiment_id).name == "jax2tflite-2"
    assert client.get_experiment(admins).lifecycle_stage == "deleted"


def test_a_version_that_cannot_even_be_tagged_waits_for_the_permission(guarded, scaler):
    guarded.client.create_registered_model("another")
    version = guarded.register({"a.jaxexport": scaler.artifact}, model="another", parity="off")
    until(lambda: [line for line in guarded.service.events("errand retried") if "set-tag with 403" in line["error"]])
    let_edit(guarded, "another")
    scaler.check(guarded.download(guarded.result(version)))
