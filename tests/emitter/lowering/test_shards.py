import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec as P

from jax2tflite import emitter
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import Unsupported
from tests.support import assert_matches, check, convert, rand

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


def test_collectives_on_several_devices_are_refused():
    with pytest.raises(Unsupported, match="mesh of one device") as refusal:
        convert(on_six_devices(jax.shard_map(collectives, mesh=MESH, in_specs=P("a"), out_specs=P("a")), rand(4, 3)))
    assert {"all_reduce", "all_gather", "partition_id"} <= {each.op for each in refusal.value.obstacles}
