"""Whatever comes in, the answer is a model or a refusal, and the service lives on."""

import collections
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import export

MUTATIONS = int(os.environ.get("MUTATIONS", 40))


def originals():
    def network(image):
        features = jax.lax.conv(image, np.ones((2, 1, 3, 3), np.float32), (1, 1), "SAME")
        return jax.nn.softmax(jax.nn.relu(features).mean((2, 3)) @ np.eye(2, dtype=np.float32))

    def loop(table, indices):
        return jax.lax.scan(lambda total, index: (total + table[index], total), table[0], indices)

    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), np.float32)
    # Without source paths, so that the same seed gives the same bytes in any checkout.
    with jax._src.config.traceback_in_locations_limit(0):
        return [
            export(network, np.zeros((1, 1, 4, 4), np.float32)),
            export(loop, np.zeros((4, 2), np.float32), np.zeros(3, np.int32)),
            export(lambda x: {"y": jnp.concatenate([x, x * 2]).reshape(-1)}, any_batch),
        ]


def mutate(artifact, seed):
    chance = random.Random(seed)
    data, at = bytearray(artifact), chance.randrange(len(artifact))
    match chance.choice(["flip", "flip", "byte", "byte", "word", "scatter", "cut", "drop", "repeat"]):
        case "flip":
            data[at] ^= 1 << chance.randrange(8)
        case "byte":
            data[at] = chance.randrange(256)
        case "word":
            data[at : at + 4] = chance.choice([b"\0\0\0\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f"])
        case "scatter":
            for place in chance.sample(range(len(data)), 8):
                data[place] = chance.randrange(256)
        case "cut":
            del data[at:]
        case "drop":
            del data[at : at + chance.randint(1, 16)]
        case "repeat":
            data[at:at] = data[at : at + chance.randint(1, 16)]
    return bytes(data)


def test_mutated_artifacts_never_get_a_5xx(service):
    artifacts = originals()

    def send(seed):
        # Most mutations are refused early. A mutated loop may rightly run until its limit, so it is not run.
        parity = "off" if seed % 3 == 1 else "report"
        return service.convert(mutate(artifacts[seed % 3], seed), parity=parity)

    with ThreadPoolExecutor(2) as clients:
        responses = list(clients.map(send, range(MUTATIONS)))
    print(collections.Counter(response.status_code for response in responses))
    assert {seed: response.text for seed, response in enumerate(responses) if response.status_code >= 500} == {}
    assert service.convert(artifacts[0]).headers["X-Parity"] == "pass"


def test_schemathesis_finds_nothing(service, tmp_path):
    program, config = Path(sys.executable).with_name("schemathesis"), Path(__file__).with_name("schemathesis.toml")
    command = [program, "--config-file", config, "run", f"{service.url}/openapi.json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
