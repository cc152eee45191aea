"""Export a function, convert it, and run the model in the interpreter. It shares no code with the parity check."""

import os
import tempfile
from collections import Counter
from pathlib import Path

import jax
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from jax2tflite import emitter
from jax2tflite.schemas.options import Options

BACKENDS = ("direct", "tf")
CHECKED_BACKENDS = list(BACKENDS)
"""Those that `check` tries unless it is given one. The fast tier leaves out `tf`."""
MOST_OPS_FOR_TF = float("inf") if os.environ.get("ALL_MODELS_ON_TF") else 300
TOLERANCES = {"float16": 1e-2, "bfloat16": 4e-2}
BUILTINS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


def rand(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def export(function, *args, shapes=None, constraints=(), platforms=None, vjp_order=0):
    """The serialized artifact. `shapes` holds a symbolic shape for each argument."""
    specs = args if shapes is None else jax.export.symbolic_args_specs(args, shapes, constraints=constraints)
    return bytes(jax.export.export(jax.jit(function), platforms=platforms)(*specs).serialize(vjp_order))


def as_array(leaf):
    """A leaf as the model takes or gives it."""
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    array = np.asarray(leaf)
    if array.dtype == jax.dtypes.float0:
        return np.zeros(array.shape, bool)
    name = array.dtype.name
    if name.startswith(("bfloat", "float8", "float4")):
        return array.astype(np.float32)
    return array.astype(name.replace("int4", "int8")) if name.endswith("int4") else array


class Model:
    def __init__(self, content):
        self.content = content
        self.unpacked = schema.ModelT.InitFromPackedBuf(content)
        self.interpreter = None

    @property
    def ops(self):
        """The builtins of all subgraphs, in order."""
        codes = self.unpacked.operatorCodes
        operators = (op for subgraph in self.unpacked.subgraphs for op in subgraph.operators or ())
        return [BUILTINS[codes[op.opcodeIndex].builtinCode] for op in operators]

    @property
    def counts(self):
        return Counter(self.ops)

    def __call__(self, *args):
        interpreter = self.interpreter = self.interpreter or Interpreter(model_content=self.content)
        pairs = list(zip(interpreter.get_input_details(), map(as_array, jax.tree.leaves(args)), strict=True))
        for detail, array in pairs:
            if tuple(detail["shape"]) != array.shape:
                interpreter.resize_tensor_input(detail["index"], array.shape, strict=True)
        interpreter.allocate_tensors()
        for detail, array in pairs:
            if array.size:
                interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        return [
            np.asarray(interpreter.get_tensor(each["index"]))
            if all(each["shape"])
            else np.zeros(each["shape"], each["dtype"])
            for each in interpreter.get_output_details()
        ]


def convert(artifact, weights=None, **options):
    """The model of a serialized artifact, by default from the direct back end and unchecked."""
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "model.jaxexport"), Path(folder, "model.tflite")
        source.write_bytes(artifact)
        emitter.convert(source, target, Options(**{"backend": "direct", "parity": "off", **options}), weights=weights)
        return Model(target.read_bytes())


def assert_matches(got, wanted, tol=None):
    """Integers exactly, and floats within tol * (|want| + mean |want|)."""
    leaves = jax.tree.leaves(wanted)
    assert len(got) == len(leaves)
    for have, leaf in zip(got, leaves):
        want = as_array(leaf)
        assert (have.shape, have.dtype) == (want.shape, want.dtype)
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(have, want)
            continue
        t = TOLERANCES.get(leaf.dtype.name, 1e-4) if tol is None else tol
        have, want = (x.astype(np.result_type(x, np.float64)) for x in (have, want))
        sizes = np.abs(want[np.abs(want) < 1e30])
        np.testing.assert_allclose(have, want, rtol=t, atol=t * (sizes.mean() if sizes.size else 0) + 1e-37)


def check(function, *args, more=(), shapes=None, constraints=(), platforms=None, tol=None, **options):
    """Assert that the model gives what JAX gives, for `args` and for each tuple in `more`. Returns the model.

    Without a `backend` it holds both to that, and returns the direct one's model. The TFLite converter takes many
    seconds over a long program, so that goes to `tf` only if the test or ALL_MODELS_ON_TF asks for it.
    """
    artifact = export(function, *args, shapes=shapes, constraints=constraints, platforms=platforms)
    samples = [jax.tree.map(jax.numpy.asarray, sample) for sample in (args, *more)]
    wanted = [jax.jit(function)(*sample) for sample in samples]
    backends = [options.pop("backend")] if "backend" in options else CHECKED_BACKENDS
    models = [convert(artifact, backend=backends[0], **options)]
    models += [convert(artifact, backend=x, **options) for x in backends[1:] if len(models[0].ops) <= MOST_OPS_FOR_TF]
    for backend, model in zip(backends, models):
        for sample, results in zip(samples, wanted):
            try:
                assert_matches(model(*sample), results, tol)
            except AssertionError as error:
                error.add_note(f"backend={backend}")
                raise
    return models[0]
