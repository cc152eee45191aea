"""Converts an artifact with one of Google's converters: python peers.py PEER [ARTIFACT MODEL]

jax2tf   jax2tf.convert and tf.lite.TFLiteConverter, with builtin ops only
litert   litert-converter's StableHLO pipeline. It is installed under .tools/, since it cannot share a process with
         TensorFlow.
"""

from __future__ import annotations

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[1] / ".tools"
LITERT = TOOLS / "litert-converter"


def with_jax2tf(content: bytearray) -> bytes:
    import jax
    import tensorflow as tf
    from jax.experimental import jax2tf

    exported = jax.export.deserialize(content)

    def call(*leaves: jax.Array) -> list[jax.Array]:
        args, kwargs = exported.in_tree.unflatten(leaves)
        return jax.tree.leaves(exported.call(*args, **kwargs))

    shapes = [", ".join(map(str, aval.shape)) for aval in exported.in_avals]
    specs = [tf.TensorSpec([n if isinstance(n, int) else None for n in x.shape], x.dtype) for x in exported.in_avals]
    function = tf.function(jax2tf.convert(call, polymorphic_shapes=shapes, with_gradient=False), autograph=False)
    return tf.lite.TFLiteConverter.from_concrete_functions([function.get_concrete_function(*specs)]).convert()


def with_litert(content: bytearray) -> bytes:
    import jax
    from jaxlib.mlir.dialects import stablehlo as writer
    from litert_converter.mlir import ir, passmanager
    from litert_converter.mlir._mlir_libs import converter_api_ext as converter
    from litert_converter.mlir.dialects import stablehlo as reader

    exported = jax.export.deserialize(content)
    # It reads only an older StableHLO than JAX writes.
    with jax.interpreters.mlir.make_ir_context() as context:
        readable = writer.get_smaller_version(writer.get_current_version(), reader.get_current_version())
        parsed = writer.deserialize_portable_artifact(context, exported.mlir_module_serialized)
        code = writer.serialize_portable_artifact(parsed, readable)
    with ir.Context() as context, ir.Location.unknown():
        converter.prepare_mlir_context(context)
        module = reader.deserialize_portable_artifact(context, code)
        sides = (("input", exported.in_avals), ("output", exported.out_avals))
        names = ([f"{side}_{i}" for i in range(len(avals))] for side, avals in sides)
        converter.set_signature(module.operation, "serving_default", *names)
        converter.run_convert_to_tfl_passes(module, passmanager.PassManager(), converter.ConvertToTFLConfig())
        return converter.export_flatbuffer_to_bytes(module.operation)


def main(peer: str, *paths: str) -> None:
    if peer == "litert" and Path(sys.prefix) != LITERT:
        uv, python = TOOLS / "uv/bin/uv", LITERT / "bin/python"
        if not python.exists():
            subprocess.run([uv, "venv", "--python", sys.executable, LITERT], check=True)
            packages = [f"jax=={version('jax')}", "flatbuffers", "litert-converter==0.5.0"]
            subprocess.run([uv, "pip", "install", "--compile-bytecode", "--python", LITERT, *packages], check=True)
        os.execv(python, [python, __file__, peer, *paths])
    if paths:
        convert = {"jax2tf": with_jax2tf, "litert": with_litert}[peer]
        Path(paths[1]).write_bytes(convert(bytearray(Path(paths[0]).read_bytes())))


if __name__ == "__main__":
    main(*sys.argv[1:])
