import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec as P

from jax2tflite import emitter
from jax2tflite.schemas.options import Options
from tests.support import Model, assert_matches, check, convert, rand

MESH = AbstractMesh((2, 3), ("a", "b"), (AxisType.Auto,) * 2)


def on_six_devices(function, *args):
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(MESH, P())) for x in args]
    return bytes(jax.export.export(jax.jit(function), platforms=["cpu"])(*specs).serialize())


def test_the_body_runs_on_each_shard():
    def body(x, y):
        return x - x.mean(), y[::-1], jnp.ones(1)

    specs = {"in_specs": (P("a", "b"), P(("b", "a"))), "out_specs": (P("a", "b"), P(("a", "b")), P())}
    x, y = rand(4, 6), rand(12)
    tiles = x.reshape(2, 2, 3, 2)
    centred = (tiles - tiles.mean((1, 3), keepdims=True)).reshape(4, 6)
    moved = y.reshape(3, 2, 2).transpose(1, 0, 2)[..., ::-1].ravel()
    model = convert(on_six_devices(jax.shard_map(body, mesh=MESH, **specs), x, y))
    assert_matches(model(x, y), (centred, moved, np.ones(1, np.float32)))


def test_the_reference_runs_the_body_on_each_shard_too(tmp_path):
    source, specs = tmp_path / "model.jaxexport", {"in_specs": P(("b", "a"), None), "out_specs": P("a", "b")}
    source.write_bytes(on_six_devices(jax.shard_map(lambda x: jnp.cumsum(x, 0), mesh=MESH, **specs), rand(12, 2)))
    assert emitter.convert(source, tmp_path / "model.tflite", Options(backend="direct")).verdict == "pass"


def collectives(x):
    exchanged = lax.all_to_all(lax.all_gather(x, "a", tiled=True), "a", 0, 0, tiled=True)
    return lax.psum(x, "a") + lax.ppermute(x, "a", [(0, 0)]) + lax.axis_index("a") + exchanged[: len(x)]


def test_collectives_on_one_device():
    mesh = Mesh(jax.devices()[:1], ("a",))
    check(jax.shard_map(collectives, mesh=mesh, in_specs=P("a"), out_specs=P("a")), rand(4, 3))


def exchanges(x, w):
    spread = lax.all_to_all(lax.all_gather(x, "a", axis=1, tiled=True), "b", 0, 1, tiled=True)
    summed = lax.psum_scatter(x @ w, "b", tiled=True) + lax.pmax(x, ("a", "b"))[:1] * lax.axis_index("b")
    return spread, summed, lax.ppermute(x, "b", [(0, 2), (1, 0)]) - lax.pmean(x, "a")


def ring(x, w):
    def step(_, state):
        x, total = state
        return lax.ppermute(x, "b", [(0, 1), (1, 2), (2, 0)]), jnp.tanh(total + lax.psum(x @ w, "a"))

    return lax.fori_loop(0, 20, step, (x, x))


def uneven_loops(x, w):
    return [lax.while_loop(lambda y: abs(y).sum() < 50 + 40 * lax.axis_index("a"), lambda y: y * 1.5 + w[0], x)]


def training(x, w):
    gradient = jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)
    return [w - lax.pmean(gradient, ("a", "b"))]


def run_by_vmap(body, x, w):
    """`vmap` gives named axes the same meaning, on one device."""
    tiles = x.reshape(2, 3, 3, 4)
    inner = jax.vmap(body, (0, None), axis_name="b")
    return [y.reshape(-1, y.shape[-1]) for y in jax.vmap(inner, (0, None), axis_name="a")(tiles, w)]


@pytest.mark.parametrize("body", [exchanges, ring, uneven_loops, training])
def test_collectives_on_several_devices(body, tmp_path):
    x, w, rows = rand(18, 4), rand(4, 4), P(("a", "b"))
    mapped = jax.shard_map(body, mesh=MESH, in_specs=(rows, P()), out_specs=rows, check_vma=False)
    (source := tmp_path / "model.jaxexport").write_bytes(on_six_devices(mapped, x, w))
    assert emitter.convert(source, tmp_path / "model.tflite", Options(backend="direct")).verdict == "pass"
    if body is not exchanges:  # vmap has no partial permutation
        assert_matches(Model((tmp_path / "model.tflite").read_bytes())(x, w), run_by_vmap(body, x, w))


def test_what_a_real_mesh_computes(tmp_path):
    """Only a new process can be given several devices."""
    script = """if True:
        import sys, jax, numpy as np
        jax.config.update("jax_num_cpu_devices", 6)
        from jax.sharding import Mesh, PartitionSpec as P
        from tests.emitter.lowering.test_shards import exchanges, rand
        mesh, rows = Mesh(np.reshape(jax.devices(), (2, 3)), ("a", "b")), P(("a", "b"))
        centred = lambda x: x - jax.lax.pmean(x, ("a", "b")) + jax.lax.all_gather(x, ("b", "a"))[1]
        inner = jax.shard_map(centred, in_specs=P("b"), out_specs=P("b"), axis_names={"b"})
        x, w = rand(18, 4), rand(4, 4)
        cases = {
            "exchanges": (jax.shard_map(exchanges, mesh=mesh, in_specs=(rows, P()), out_specs=rows), x, w),
            "nested": (jax.shard_map(inner, mesh=mesh, in_specs=P("a"), out_specs=P("a"), axis_names={"a"}), x),
            "pmap": (jax.pmap(lambda x: x / jax.lax.psum(x * x, "i"), "i"), x.reshape(6, 12)),
        }
        for name, (function, *args) in cases.items():
            with open(f"{sys.argv[1]}/{name}.jaxexport", "wb") as file:
                file.write(jax.export.export(jax.jit(function))(*args).serialize())
            np.savez(f"{sys.argv[1]}/{name}.npz", *args, *jax.tree.leaves(jax.jit(function)(*args)))
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=Path(__file__).parents[3])
    for name, count in {"exchanges": 2, "nested": 1, "pmap": 1}.items():
        arrays = list(np.load(tmp_path / f"{name}.npz").values())
        assert_matches(convert((tmp_path / f"{name}.jaxexport").read_bytes())(*arrays[:count]), arrays[count:])
