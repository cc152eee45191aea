"""What the formats have in common, and the files of the two frozen ones."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

from jax2tflite import emitter
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import InvalidOption, Unsupported
from tests.emitter.formats.support import Converted, in_tfjs
from tests.support import assert_matches, export, rand

FORMATS = ["saved_model", "graph_def", "tfjs"]


def recurrent(state, unused, steps):
    final = jax.lax.scan(lambda h, x: (jnp.tanh(h @ (rand(40, 40) / 8) + x), None), state, steps)[0]
    return {"state": final, "same": final, "fixed": jnp.int32(3)}


ARGUMENTS = rand(40), rand(0, 2), rand(12, 40)


@pytest.mark.parametrize("format", FORMATS)
def test_the_same_artifact_gives_the_same_bytes(tmp_path, format):
    artifact = export(recurrent, *ARGUMENTS, vjp_order=1)
    first, second = (Converted(tmp_path / name, artifact, format).file.read_bytes() for name in "ab")
    assert first == second


@pytest.mark.parametrize("format", FORMATS)
def test_options_of_tflite_are_refused(format):
    with pytest.raises(InvalidOption, match=r"not take backend=direct and target=litert. Pass backend=tf and"):
        Options.parse({"format": format, "backend": "direct", "target": "litert"})


@pytest.mark.parametrize("format", ["graph_def", "tfjs"])
def test_a_frozen_graph_holds_one_function(tmp_path, format):
    with pytest.raises(InvalidOption, match=r"holds one function.*format=saved_model"):
        Converted(tmp_path, dict.fromkeys("ab", export(jnp.sin, rand(2))), format)


def test_a_graph_def_has_nodes_with_the_users_names(tmp_path):
    model = Converted(tmp_path, export(recurrent, *ARGUMENTS), "graph_def")
    frozen = tf.compat.v1.GraphDef.FromString(model.file.read_bytes())
    assert [node.name for node in frozen.node if node.op == "Placeholder"] == ["state", "input_1", "steps"]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(frozen, name="")
        got = session.run(["fixed:0", "same:0", "state_2:0"], {"state:0": ARGUMENTS[0], "steps:0": ARGUMENTS[2]})
    assert_matches([np.asarray(x) for x in got], recurrent(*ARGUMENTS))


def test_tfjs_weights_come_in_shards_and_narrow_types_are_widened(tmp_path):
    def lookup(table, größe, unused):
        return {"größe": table[größe], "half": (größe / 3).astype(jnp.float16), "next": größe + 1}

    table, ids = rand(256, 5000), np.uint8([0, 255, 209])
    np.savez(tmp_path / "weights.npz", table=table)
    model = Converted(tmp_path, export(lookup, table, ids, rand(0)), "tfjs", weights=tmp_path / "weights.npz")
    shards = json.loads((model.folder / "model.json").read_text())["weightsManifest"][0]["paths"]
    assert shards == ["group1-shard1of2.bin", "group1-shard2of2.bin"]
    assert (model.folder / shards[0]).stat().st_size == 4 * 2**20
    (got,) = in_tfjs(model, [{"größe": ids.astype(np.int32), "input_2": rand(0)}])
    np.testing.assert_array_equal(got["größe"], table[ids])
    np.testing.assert_array_equal(got["half"], (ids / 3).astype(np.float16))
    np.testing.assert_array_equal(got["next"], [1, 0, 210])


def test_what_tfjs_cannot_express_is_refused_by_line(tmp_path):
    def wide(x, rows):
        hashed = x.astype(jnp.int64) * 2**40 % 1009
        return hashed.astype(jnp.int32), jax.ops.segment_max(rows, x, 100_000)

    with jax.enable_x64():
        artifact = export(wide, np.zeros(100, np.int32), rand(100, 10))
    with pytest.raises(Unsupported) as refusal:
        Converted(tmp_path, artifact, "tfjs")
    first = wide.__code__.co_firstlineno
    reasons = {(each.source.line - first, each.reason[:18]) for each in refusal.value.obstacles}
    assert reasons >= {(1, "TF.js has no int64"), (2, "TF.js can only sca")}
    inspection = emitter.inspect(tmp_path / "serving_default.jaxexport", Options(format="tfjs"))
    assert inspection.obstacles == refusal.value.obstacles


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("function", "args"), [(lambda: jnp.arange(3.0), ()), (lambda n: n, (np.int32(2),))])
def test_a_function_that_computes_nothing(tmp_path, format, function, args):
    report = Converted(tmp_path, export(function, *args, vjp_order=1), format, parity="report").report
    assert report.verdict == "pass", report.summary
