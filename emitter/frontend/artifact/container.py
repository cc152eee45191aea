"""Reads the flatbuffer that `Exported.serialize` writes.

`jax.export.deserialize` refuses what older releases wrote, and pytree classes that this process has not registered.
Neither matters to a converter, so the fields are read one by one.
"""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax2tflite.emitter.frontend.artifact import bytecode, names
from jax2tflite.emitter.frontend.artifact.without_jax import JAX_VERSION, new_context, schema
from jax2tflite.emitter.ir import Array, DType, dims
from jax2tflite.files import file_types
from jax2tflite.schemas import InvalidArtifact

# In the order of the schema's DType enum.
_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128", "bfloat16", "int4", "uint4"),
    *("float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float0"),
    *("float8_e4m3", "float8_e3m4", "float8_e8m0fnu", "float4_e2m1fn", "key<fry>", "key<rbg>", "key<urbg>"),
)
_KEY_WORDS = {"key<fry>": "2", "key<rbg>": "4", "key<urbg>": "4"}
_CORRUPTION = (struct.error, LookupError, ValueError, TypeError, AttributeError, SyntaxError, RecursionError)


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One flattened argument or result, as the StableHLO module has it: a PRNG key is its uint32 words."""

    name: str
    shape: tuple[str, ...]
    dtype: DType
    jax_dtype: str
    path: names.LeafPath


@dataclasses.dataclass(frozen=True)
class Artifact:
    function: str
    jax_version: str | None
    platforms: tuple[str, ...]
    devices: int
    arguments: tuple[Leaf, ...]
    results: tuple[Leaf, ...]
    kept: tuple[int, ...]
    """The positions of the arguments that `main` takes. The others are unused."""
    module: ir.Module
    """Some constants in the graph are views of its memory, so it must outlive them."""
    weights: Mapping[bytes, Array]
    """What the module's markers stand for: see `bytecode`."""
    path: Path
    _table: Any

    @property
    def platform(self) -> str:
        """The platform whose code is converted."""
        return "cpu" if "cpu" in self.platforms else self.platforms[0]

    @property
    def serialized(self) -> Array:
        """The module's bytecode, as a view of the file."""
        return np.asarray(self._table.MlirModuleSerializedAsNumpy())

    @property
    def has_gradient(self) -> bool:
        return self._table.Vjp() is not None

    @cached_property
    def gradient(self) -> Artifact:
        """The VJP: from the arguments and the results' cotangents to the arguments' cotangents."""
        return _checked(self._table.Vjp, self.path)

    @cached_property
    def donated(self) -> list[int]:
        """The positions of the arguments whose buffers the function may reuse."""
        attributes = list(names.main_function(self.module).attributes.get("arg_attrs") or ())
        own = zip(reversed(self.kept), reversed(attributes))
        return sorted(i for i, each in own if "tf.aliasing_output" in each or "jax.buffer_donor" in each)

    @cached_property
    def variables(self) -> list[str]:
        return dims.variables(*(size for leaf in self.arguments for size in leaf.shape))


def read(path: Path) -> Artifact:
    file_types.check_start(path)
    return _checked(lambda: schema.Exported.GetRootAs(memoryview(np.memmap(path, mode="r"))), path)


def _checked(table: Callable[[], Any], path: Path) -> Artifact:
    try:
        return _artifact(table(), path)
    except _CORRUPTION:
        raise file_types.not_an_artifact(path) from None


def _artifact(table: Any, path: Path) -> Artifact:
    serialized = table.MlirModuleSerializedAsNumpy()
    if serialized[:4].tobytes() != file_types.MAGIC:
        raise ValueError("no module")
    version = table.JaxVersion().decode() if hasattr(table, "JaxVersion") and table.JaxVersion() else None
    code, weights = bytecode.split(serialized)
    module = _parsed(code, version)
    kept = tuple(table.ModuleKeptVarIdx(i) for i in range(table.ModuleKeptVarIdxLength()))
    arguments, results = names.paths(module, kept, *(list(_paths(tree)) for tree in (table.InTree(), table.OutTree())))
    platforms = tuple(table.Platforms(i).decode() for i in range(table.PlatformsLength()))
    if not platforms:
        raise ValueError("no platform")
    return Artifact(
        function=table.FunctionName().decode(),
        jax_version=version,
        platforms=platforms,
        devices=table.NrDevices() or table.NrDevicesShort(),
        arguments=_leaves(table, "In", arguments, "input"),
        results=_leaves(table, "Out", results, "output"),
        kept=kept,
        module=module,
        weights=weights,
        path=path,
        _table=table,
    )


def _parsed(code: bytes, version: str | None) -> ir.Module:
    context = new_context()
    context.attach_diagnostic_handler(lambda _: True)
    try:
        return stablehlo.deserialize_portable_artifact(context, code)
    except (ValueError, ir.MLIRError):
        raise InvalidArtifact(
            f"The StableHLO in the artifact does not parse. Either the file is corrupted, so export and send it again, "
            f"or its JAX ({version or 'not recorded'}) is too new for this installation's ({JAX_VERSION}). "
            "In that case upgrade jax2tflite, under Python 3.12 or later."
        ) from None


def _paths(tree: Any, prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if tree.Kind() == schema.PyTreeDefKind.leaf:
        yield prefix
    for i in range(tree.ChildrenLength()):
        key = tree.ChildrenNames(i).decode() if tree.Kind() == schema.PyTreeDefKind.dict else str(i)
        yield from _paths(tree.Children(i), (*prefix, key))


def _leaves(table: Any, side: str, paths: list[names.LeafPath], fallback: str) -> tuple[Leaf, ...]:
    def listed(field: str) -> list[Any]:
        count = getattr(table, f"{field}Length", lambda: 0)()
        return [getattr(table, field)(i) for i in range(count)]

    unique = listed("UniqueAvals")
    avals = [unique[i] for i in listed(f"{side}AvalsIdxs")] or listed(f"{side}Avals")
    return tuple(_leaf(*each) for each in zip(names.leaf_names(paths, fallback), avals, paths, strict=True))


def _leaf(name: str, aval: Any, path: names.LeafPath) -> Leaf:
    shape = tuple(aval.Shape(i).decode() for i in range(aval.ShapeLength()))
    for size in shape:  # raises if it is no expression
        dims.evaluate(size, {each: dims.variable(each) for each in dims.variables(size)})
    jax_dtype = _DTYPES[aval.Dtype()]
    if jax_dtype in _KEY_WORDS:
        return Leaf(name, (*shape, _KEY_WORDS[jax_dtype]), np.dtype(np.uint32), jax_dtype, path)
    dtype = np.dtype(bool if jax_dtype == "float0" else getattr(ml_dtypes, jax_dtype, jax_dtype))
    return Leaf(name, shape, dtype, jax_dtype, path)
