import json
import os
import shutil
import subprocess
from unittest import mock

import pytest
import sqlalchemy as sa

from jax2tflite.cli.arguments import parser
from jax2tflite.execution.settings import PREFIX
from jax2tflite.service.jobs.database import Database
from jax2tflite.service.settings import Settings
from tests.service.harness import ROOT, environment, needs, tool


@pytest.mark.parametrize(
    ("profile", "names"),
    [([], {"jax2tflite"}), (["--profile", "cluster"], {"jax2tflite", "api", "worker", "postgres", "s3"})],
)
def test_compose_names_only_real_commands_and_settings(profile, names):
    command = [tool("servers/bin/docker-compose"), *profile, "config", "--format", "json", "--no-env-resolution"]
    services = json.loads(subprocess.check_output(command, cwd=ROOT))["services"]
    assert set(services) == names
    tags = [service.get("image", f"jax2tflite-{name}") for name, service in services.items() if "build" in service]
    assert len(set(tags)) == len(tags)
    for service in (service for service in services.values() if "build" in service):
        parser().parse_args(service.get("command") or ["serve"])
        settings = {name.removeprefix(PREFIX).lower() for name in service["environment"] if name.startswith(PREFIX)}
        assert settings <= set(Settings.model_fields)
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))


def environments_with(folder, dotenv):
    shutil.copy(ROOT / "docker-compose.yml", folder)
    (folder / ".env").write_text(dotenv)
    command = [tool("servers/bin/docker-compose"), "--profile", "cluster", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, cwd=folder, env=environment()))["services"]
    return {name: service["environment"] for name, service in services.items()}


def settings_from(variables):
    with mock.patch.dict(os.environ, variables, clear=True):
        return Settings()


@pytest.mark.parametrize(
    ("dotenv", "anonymous", "hosts"),
    [
        ("", True, []),
        (f"{PREFIX}ALLOW_ANONYMOUS=false\n{PREFIX}ALLOWED_HOSTS=convert.example", False, ["convert.example"]),
        (f"{PREFIX}ALLOW_ANONYMOUS=", False, []),
    ],
)
def test_the_env_file_decides_who_has_access(tmp_path, dotenv, anonymous, hosts):
    environments = environments_with(tmp_path, dotenv)
    for name in "jax2tflite", "api":
        settings = settings_from(environments[name])
        assert (settings.allow_anonymous, settings.allowed_hosts) == (anonymous, ["jax2tflite", "api", *hosts])


def test_any_password_reaches_postgresql(tmp_path, postgres):
    password = "p@ss/w:rd?#%40 x"
    environments = environments_with(tmp_path, f"POSTGRES_PASSWORD='{password}'")
    assert environments["postgres"]["POSTGRES_PASSWORD"] == password
    postgres.sql(f"CREATE USER jax2tflite PASSWORD '{password}'")
    postgres.sql("CREATE DATABASE jax2tflite OWNER jax2tflite")
    url = environments["worker"][f"{PREFIX}DATABASE_URL"].replace("@postgres/", f"@127.0.0.1:{postgres.port}/")
    settings = Settings(database_url=url)
    with pytest.raises(sa.exc.OperationalError, match="password"):
        Database(settings)
    with mock.patch.dict(os.environ, environments["worker"]):
        assert Database(settings).is_new


def test_git_ignores_the_env_file():
    needs((ROOT / ".git").exists(), "a git checkout")
    assert subprocess.run(["git", "check-ignore", "--quiet", ".env"], cwd=ROOT).returncode == 0
