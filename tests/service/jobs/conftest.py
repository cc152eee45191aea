import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.service.harness import Process, free_ports, tool

# PostgreSQL will not run as root. It keeps the right to read, since its programs may be under root's home.
KEEP_READING = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
AS_NOBODY = ["setpriv", "--reuid=nobody", *KEEP_READING] if os.geteuid() == 0 else []


class Postgres(Process):
    def __init__(self, folder):
        [self.port] = free_ports(1)
        self.url = f"postgresql://tester@127.0.0.1:{self.port}/postgres"
        if AS_NOBODY:
            shutil.chown(folder, "nobody")
        data = folder / "data"
        initdb = [
            *AS_NOBODY,
            tool("servers/bin/initdb"),
            "-D",
            data,
            "-U",
            "tester",
            "--auth=trust",
            "--no-sync",
            "-E",
            "UTF8",
        ]
        subprocess.run(initdb, check=True, capture_output=True)
        (data / "pg_hba.conf").write_text("host all tester all trust\nhost all all all scram-sha-256\n")
        command = [*AS_NOBODY, tool("servers/bin/postgres"), "-D", data, "-h", "127.0.0.1", "-p", self.port, "-k", ""]
        super().__init__(command, folder / "log")

    def start(self):
        return super().start().wait_for(lambda: "ready to accept connections" in self.log.read_text())

    def sql(self, statement):
        subprocess.run([tool("servers/bin/psql"), self.url, "-qc", statement], check=True)

    def new_database(self, name):
        self.sql(f"CREATE DATABASE {name}")
        return f"{self.url.rpartition('/')[0]}/{name}"

    def crash(self):
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()


@pytest.fixture(scope="session")
def postgres():
    with tempfile.TemporaryDirectory() as folder, Postgres(Path(folder)) as server:
        yield server
        server.crash()


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names))))
    command = [tool("servers/bin/weed"), "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-s3.port.iceberg=0"]
    command += ["-master.raftHashicorp", "-master.electionTimeout=1s", *(f"-{name}={ports[name]}" for name in names)]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    keys = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "not-a-secret"}
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with Process(command, folder / "log", cwd=folder, env={**os.environ, **keys}) as server:
        signed = ["curl", "-sf", "--aws-sigv4", "aws:amz:us-east-1:s3", "-u", ":".join(keys.values())]
        signed += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        server.wait_for(lambda: subprocess.run([*signed, "-X", "PUT", f"{endpoint}/models"]).returncode == 0)
        server.variables = {**keys, "AWS_ENDPOINT": endpoint, "AWS_REGION": "us-east-1"}
        yield server


@pytest.fixture(scope="session")
def s3(seaweedfs):
    return seaweedfs.variables
