import json
import subprocess

import pytest

from jax2tflite.service.cli.arguments import parser
from jax2tflite.service.settings import PREFIX, Settings
from tests.service.harness import ROOT, tool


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
