import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from jax2tflite.schemas.problem import InvalidOption, Unsupported
from tests.emitter.formats.support import Converted
from tests.support import assert_matches, export, rand

WITHOUT_JAX = """
import json, sys
sys.modules["jax"] = sys.modules["jaxlib"] = None
import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
result = model.signatures["serving_default"](cache=tf.ones([3, 4]), Step=tf.constant(2))
print(json.dumps(result["cache"].numpy().tolist()))
"""


def meta_graph(model):
    return saved_model_pb2.SavedModel.FromString((model.folder / "saved_model.pb").read_bytes()).meta_graphs[0]


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


def test_it_has_standard_ops_and_the_users_names_and_loads_without_jax(tmp_path):
    def decode(cache, Step):
        return {"cache": jax.lax.dynamic_update_slice(cache, cache[:, :1] * 5, (0, Step))}

    artifact = export(decode, rand(2, 4), np.int32(0), shapes=("b, 4", ""), vjp_order=1)
    model = Converted(tmp_path, artifact, "saved_model")
    graph = meta_graph(model)
    ops = {op.name for op in graph.meta_info_def.stripped_op_list.op}
    assert "SelectV2" in ops
    assert not [op for op in ops if op.startswith("Xla")]
    signature = graph.signature_def["serving_default"]
    shapes = {name: [axis.size for axis in x.tensor_shape.dim] for name, x in signature.inputs.items()}
    assert shapes == {"cache": [-1, 4], "Step": []}
    run = subprocess.run([sys.executable, "-c", WITHOUT_JAX, model.folder], capture_output=True, text=True, check=True)
    assert json.loads(run.stdout) == [[1, 1, 5, 1]] * 3


def test_a_tape_gives_jaxs_gradient_with_bound_weights_and_a_symbolic_batch(tmp_path):
    def apply(params, x, labels, z):
        hidden = jnp.tanh(clipped_gradient(x) @ params["w"] / 9) * jax.lax.stop_gradient(x[:, :1])
        return {"best": hidden.argmax(-1), "picked": jnp.take_along_axis(hidden, labels, 1), "wave": z * z * 1j}

    def loss(result, xp):
        return xp.sum(result["picked"] ** 2) + xp.sum(xp.real(result["wave"]))

    params, z = {"w": rand(40, 50)}, (rand(3) + 1j * rand(3, seed=1)).astype(np.complex64)
    np.savez(tmp_path / "weights.npz", **params)
    artifact = export(
        apply, params, rand(2, 40), np.int32([[0], [0]]), z, shapes=(None, "b, _", "b, _", None), vjp_order=1
    )
    model = Converted(tmp_path, artifact, "saved_model", weights=tmp_path / "weights.npz")
    loaded = tf.saved_model.load(model.folder)

    x, labels = rand(3, 40), np.int32([[4], [49], [4]])
    watched = {"x": tf.constant(x), "z": tf.constant(z)}
    with tf.GradientTape() as tape:
        tape.watch(watched)
        value = loss(loaded.signatures["serving_default"](labels=tf.constant(labels), **watched), tf.experimental.numpy)
    got = tape.gradient(value, watched)
    by_x, by_z = jax.grad(lambda x, z: loss(apply(params, x, labels, z), jnp), (0, 1))(x, z)
    assert_matches([got["x"].numpy(), got["z"].numpy()], [by_x, by_z.conj()])


def test_a_tape_is_told_when_no_gradient_was_serialized(tmp_path):
    model = Converted(tmp_path, export(lambda x: clipped_gradient(x) * 3, rand(2)), "saved_model")
    loaded, x = tf.saved_model.load(model.folder), tf.Variable(rand(2))
    with tf.GradientTape() as tape:
        y = loaded.signatures["serving_default"](x=x)["output_0"]
    with pytest.raises(tf.errors.InvalidArgumentError, match="vjp_order=1"):
        tape.gradient(y, x)


def test_an_obstacle_in_the_gradient_is_named_as_such(tmp_path):
    @jax.custom_vjp
    def double(x):
        return 2 * x

    double.defvjp(lambda x: (2 * x, None), lambda _, g: ((g.astype(jnp.float64) * np.pi).astype(jnp.float32),))
    with jax.enable_x64():
        artifact = export(double, rand(2), vjp_order=1)
    with pytest.raises(Unsupported, match=r"multiply at .* float64 .* in the gradient: serialize without `vjp_order`"):
        Converted(tmp_path, artifact, "saved_model")


def test_signatures_share_their_weights_and_take_pinned_dimensions(tmp_path):
    table = rand(300, 64)
    functions = {"embed": lambda x: jnp.asarray(table)[x.argmax(-1)], "shift": lambda x: table + x.sum()}
    artifacts = {name: export(f, rand(2, 300), shapes=("b, _",)) for name, f in functions.items()}
    model = Converted(tmp_path, artifacts, "saved_model", dims="b=3")
    assert (model.folder / "variables/variables.data-00000-of-00001").stat().st_size < 1.1 * table.nbytes
    loaded, x = tf.saved_model.load(model.folder), rand(3, 300)
    for name, function in functions.items():
        assert loaded.signatures[name].structured_input_signature[1]["x"].shape == (3, 300)
        assert_matches([loaded.signatures[name](x=tf.constant(x))["output_0"].numpy()], function(x))


def test_tensorflows_optimizer_keeps_the_arithmetic(tmp_path):
    def fragile(x):
        return jnp.floor_divide(x, 41.0), jnp.log1p(x * 1e-9), (x * 1e-9).astype(jnp.float16), jnp.round(x / 2)

    x = np.float32([41, 82, 123, 5])
    loaded = tf.saved_model.load(Converted(tmp_path, export(fragile, x), "saved_model").folder)
    got = loaded.signatures["serving_default"](x=tf.constant(x))
    assert_matches([got[f"output_{i}"].numpy() for i in range(4)], jax.jit(fragile)(x))


@pytest.mark.parametrize(
    ("function", "named"),
    [(lambda a, A: a + A, "a, A"), (lambda größe, b: größe + b, "größe"), (lambda _x, b: _x, "_x")],
)
def test_names_that_tensorflow_cannot_hold_are_refused(tmp_path, function, named):
    with pytest.raises(InvalidOption, match=f"inputs named {named}\\. .*Rename"):
        Converted(tmp_path, export(function, rand(2), rand(2)), "saved_model")
