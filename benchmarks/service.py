"""Measures the service's overhead on a conversion, and its throughput under load.

    python -m benchmarks.service

Latencies are compared with the same conversion by `jax2tflite convert`, which pays for its imports every time.
"""

import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np
import psutil

from tests.service.harness import Service, cli
from tests.support import export

REPEATS, JOBS, CLIENTS, UPLOAD_BYTES = 15, 200, 16, 1_500_000_000
RANDOM = np.random.default_rng(0)


def small_network():
    """A two-layer classifier with new weights each time, so that no cache holds it."""
    first, second = (RANDOM.normal(size=shape).astype(np.float32) / 8 for shape in [(64, 128), (128, 10)])
    return export(lambda x: jax.nn.softmax(jax.nn.relu(x @ first) @ second), np.zeros((1, 64), np.float32))


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def convert(service, backend, artifact):
    response = service.convert(artifact, backend=backend)
    assert response.headers.get("X-Parity") == "pass", response.text


def cpu_seconds(service):
    """The CPU time of the service and its finished jobs. Unlike latency, it hardly depends on the machine's load."""
    return sum(sum(process.cpu_times()[:4]) for process in (service.process, *service.process.children()))


def latency(service, backend, folder):
    artifacts = [small_network() for _ in range(REPEATS)]
    send = partial(convert, service, backend)
    send(small_network())
    medians = {}
    for name in "warm", "cached":
        before = cpu_seconds(service)
        medians[name] = statistics.median(seconds(partial(send, each)) for each in artifacts)
        spent = (cpu_seconds(service) - before) / REPEATS
        print(f"{backend}, {name}: {medians[name] * 1000:.0f} ms, and {spent * 1000:.0f} ms of CPU")

    (folder / "a").write_bytes(artifacts[0])
    alone = seconds(lambda: cli("convert", "a", "-o", "b", cwd=folder, backend=backend).check_returncode())
    print(f"{backend}, command: {alone:.1f} s, {alone / medians['warm']:.1f} times the warm service")


def throughput(service):
    artifacts = [small_network() for _ in range(JOBS)]
    with ThreadPoolExecutor(CLIENTS) as clients:
        total = seconds(lambda: list(clients.map(partial(convert, service, "direct"), artifacts)))
    print(f"{JOBS} jobs from {CLIENTS} clients: all passed in {total:.0f} s, {JOBS / total:.1f} a second")


def upload(service, folder):
    """The job fails, since zeros are no weights, but only after the upload was stored and fetched by the worker."""
    with (folder / "weights").open("wb+") as weights:
        weights.truncate(UPLOAD_BYTES)
        files = {"artifact": small_network(), "weights": weights}
        start = time.perf_counter()
        job = service.http.post("/v1/jobs", files=files).raise_for_status().json()
        accepted = time.perf_counter() - start
    assert service.finish(job)["problem"]["code"] == "invalid_weights"
    status = dict(line.split(":") for line in Path(f"/proc/{service.process.pid}/status").read_text().splitlines())
    peak = int(status["VmHWM"].split()[0]) * 1024
    print(
        f"{UPLOAD_BYTES / 1e9} GB upload: accepted in {accepted:.1f} s; the API process peaked at {peak / 1e6:.0f} MB"
    )


def main():
    print(f"{psutil.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as name, Service(folder := Path(name)) as service:
        for backend in "direct", "tf":
            latency(service, backend, folder)
        throughput(service)
        upload(service, folder)
    print(f"load {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
