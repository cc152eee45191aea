"""What reading an artifact needs of JAX, without the second that `import jax` takes."""

import importlib.metadata
import importlib.util
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

_JAX = importlib.metadata.distribution("jax")
JAX_VERSION = _JAX.version


def _container_schema() -> Any:
    """The generated flatbuffer classes, which import nothing of the package that they are in."""
    path = str(_JAX.locate_file("jax/_src/export/serialization_generated.py"))
    spec = importlib.util.spec_from_file_location("serialization_generated", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


schema = _container_schema()


def new_context() -> ir.Context:
    """With the dialects that artifacts use. JAX's own is shared, and would keep the weights after a conversion."""
    context, upstream = ir.Context(), ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(upstream)
    context.append_dialect_registry(upstream)
    context.load_all_available_dialects()
    context.enable_multithreading(False)
    for dialect in (stablehlo, chlo, sdy):
        dialect.register_dialect(context)
    mhlo.register_mhlo_dialect(context)
    return context
