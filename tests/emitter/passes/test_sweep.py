"""Every float op over all exponents of float32, on each runtime, against NumPy in float64."""

import math
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax2tflite.emitter.backends import direct
from jax2tflite.emitter.ir import F32, KeepsNan, Program, ops, workspace
from jax2tflite.emitter.tflite import ModelFile
from jax2tflite.emitter.tflite.kernels import KERNELS
from tests.support import BACKENDS, convert, export

LARGEST, TINY = (float(x) for x in (np.finfo(np.float32).max, np.finfo(np.float32).tiny))
SIZES = np.outer(2.0 ** np.arange(-126, 128), [1, 1.2, 1.45, 1.7, 1.9999999]).ravel()
POINTS = np.concatenate([[0], SIZES, -SIZES, np.linspace(-90, 90, 721), np.linspace(88, 88.72, 40)]).astype(np.float32)
erf, erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))

NAMES = "abs negative sign floor ceil rint square sqrt cbrt exp expm1 exp2 log log1p log2 tanh sinh cosh arctan arcsinh"
OPS = {
    name: (getattr(jnp, name), getattr(np, name)) for name in [*NAMES.split(), "reciprocal", "sin", "cos", "tan"]
} | {
    "rsqrt": (lax.rsqrt, lambda x: x**-0.5),
    "power": (lambda x: x**0.75, lambda x: x**0.75),
    "hypot": (lambda x: jnp.hypot(x, x / 2), lambda x: np.hypot(x, x / 2)),
    "atan2": (lambda x: jnp.arctan2(3.0, x), lambda x: np.arctan2(3, x)),
    "remainder": (lambda x: lax.rem(x, 3.0), lambda x: np.fmod(x, 3)),
    "erf": (lax.erf, erf),
    "sigmoid": (jax.nn.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "softplus": (jax.nn.softplus, lambda x: np.logaddexp(x, 0)),
    "relu6": (jax.nn.relu6, lambda x: np.clip(x, 0, 6)),
    "elu": (jax.nn.elu, lambda x: np.where(x < 0, np.expm1(x), x)),
    "leaky_relu": (jax.nn.leaky_relu, lambda x: np.maximum(x, x / 100)),
    "hard_swish": (jax.nn.hard_swish, lambda x: x * np.clip(x + 3, 0, 6) / 6),
    "gelu": (lambda x: jax.nn.gelu(x, approximate=False), lambda x: x * erfc(-x / math.sqrt(2)) / 2),
    "softmax": (lambda x: jax.nn.softmax(jnp.stack([x, x * 0], -1))[:, 0], lambda x: 1 / (1 + np.exp(-x))),
}
ABSOLUTE = {"sin": 1e-6, "cos": 1e-6, "gelu": 1e-6, "log": 1e-7, "log2": 1e-7, "hard_swish": 1e-7}
"""For the functions that have a root other than 0, or compute a tail by cancellation."""

RUN = """
import importlib, sys, numpy as np
api = importlib.import_module(sys.argv[1] + ".interpreter")
model = api.Interpreter("model.tflite", experimental_op_resolver_type=getattr(api.OpResolverType, sys.argv[2]))
model.allocate_tensors()
model.set_tensor(model.get_input_details()[0]["index"], np.load("points.npy"))
model.invoke()
np.save("results.npy", [model.get_tensor(each["index"]) for each in model.get_output_details()])
"""
RUNTIMES = {
    "xnnpack": (sys.executable, "ai_edge_litert", "AUTO"),
    "builtin": (sys.executable, "ai_edge_litert", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"),
    "2.14": (os.environ.get("JAX2TFLITE_OLD_RUNTIME"), "tflite_runtime", "AUTO"),
}


@pytest.fixture(scope="module", params=[(backend, numerics) for backend in BACKENDS for numerics in ("fast", "strict")])
def swept(request, tmp_path_factory):
    (backend, numerics), folder = request.param, tmp_path_factory.mktemp("sweep")
    artifact = export(lambda x: [function(x) for function, _ in OPS.values()], POINTS)
    (folder / "model.tflite").write_bytes(convert(artifact, backend=backend, numerics=numerics).content)
    np.save(folder / "points.npy", POINTS)
    return folder


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_finite_results_are_right(swept, runtime):
    folder, (python, *arguments) = swept, RUNTIMES[runtime]
    if not python:
        pytest.skip("needs `make old-runtime`")
    subprocess.run([python, "-c", RUN, *arguments], cwd=folder, check=True, capture_output=True)
    faults = {}
    for (name, (_, exact)), got in zip(OPS.items(), np.load(folder / "results.npy"), strict=True):
        wanted = exact(POINTS.astype(float))
        promised = (np.abs(wanted) < LARGEST * 0.999) & ((np.abs(POINTS) > 4 * TINY) | (np.abs(wanted) > 4 * TINY))
        slack = ABSOLUTE.get(name, 0) + 1e-37
        if (wrong := promised & ~np.isclose(got, wanted, rtol=2e-5, atol=slack)).any():
            faults[name] = wrong.sum(), *(each[wrong][[0, -1]].tolist() for each in (POINTS, got, wanted))
    assert not faults


@pytest.mark.parametrize("runtime", ["xnnpack", "builtin"])
def test_each_kernel_keeps_nan_where_its_op_declares_it(runtime, tmp_path):
    level = KeepsNan.IN_XNNPACK if runtime == "xnnpack" else KeepsNan.ON_CPUS
    declaring = [
        x.op for x in KERNELS if x.op and issubclass(x.op, ops.Unary | ops.AlongRows) and x.op.keeps_nan >= level
    ]
    attributes = {ops.LeakyRelu: [0.1], ops.Gelu: [False], ops.Cast: [F32]}
    with workspace(simplifying=False):
        x, model = ops.Input((67,), F32), ModelFile()
        results = {op.name: op(x, *attributes.get(op, ())) for op in declaring if not issubclass(op, ops.Part)}
        direct.emit(Program({"x": x}, results), {}, model)
    model.write(tmp_path / "model.tflite")
    np.save(tmp_path / "points.npy", np.resize(np.float32([np.nan, -np.nan]), 67))
    python, *arguments = RUNTIMES[runtime]
    subprocess.run([python, "-c", RUN, *arguments], cwd=tmp_path, check=True, capture_output=True)
    assert [name for name, got in zip(results, np.load(tmp_path / "results.npy")) if not np.isnan(got).all()] == []
