"""An entry point of the model: one artifact, with its dimensions pinned and its weights bound, as a program."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jax2tflite.emitter.frontend import weights
from jax2tflite.emitter.frontend.artifact import Artifact, Leaf
from jax2tflite.emitter.frontend.artifact.names import distinct
from jax2tflite.emitter.frontend.constraints import Constraints
from jax2tflite.emitter.frontend.importer import Place, Site, import_artifact
from jax2tflite.emitter.ir import Array, Program, Shape, Value, b, constant, dims, dtypes, with_origin
from jax2tflite.emitter.ir.ops import Input
from jax2tflite.schemas import InvalidOption, LimitExceeded, Limits, Obstacle, Tensor
from jax2tflite.schemas.inspection import Role

DEFAULT_SIGNATURE = "serving_default"


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """State that the model keeps from call to call."""

    name: str
    initial: Array


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output of the model."""

    position: int
    """Its index among the artifact's flattened arguments or results."""
    leaf: Leaf
    shape: Shape
    role: Role = dataclasses.field(default="data", compare=False)
    """Set by `ports.with_roles`, as `partners` is."""
    partners: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    variable: Variable | None = dataclasses.field(default=None, compare=False)
    """The variable that takes its place in the finished model. Set by `variables.with_variables`."""

    @property
    def name(self) -> str:
        return self.leaf.name

    @property
    def dtype(self) -> dtypes.DType:
        return dtypes.in_model(self.leaf.dtype)

    def fits(self, other: "Port") -> bool:
        """Whether one array can be both. A symbolic size may be any."""
        return self.dtype == other.dtype and dims.may_equal(self.shape, other.shape)

    def described(self) -> Tensor:
        shape = [dims.written(size, text) for size, text in zip(self.shape, self.leaf.shape)]
        types = {"dtype": self.dtype.name, "jax_dtype": self.leaf.jax_dtype}
        return Tensor(name=self.name, shape=shape, role=self.role, partners=list(self.partners), **types)


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    artifact: Artifact
    inputs: list[Port]
    outputs: list[Port]
    bound: Mapping[int, Array]
    """The arguments that became constants, by position, in the checkpoint's types."""
    pinned: Mapping[str, int]
    constraints: Constraints
    example: Mapping[str, int]
    """Small sizes for the dimensions that stay symbolic."""
    program: Program
    """As imported, before any pass."""
    ops: Counter[str]
    obstacles: list[Obstacle]
    inner: Mapping[Place, tuple[Site, Value]]
    """The artifact's values inside loops and branches, which the program's `stands_for` leaves out."""
    checkpoint: Mapping[str, Path] = dataclasses.field(default_factory=dict)
    """For each key of the checkpoint, the file that holds it."""
    keys: Mapping[int, str] = dataclasses.field(default_factory=dict)
    """The checkpoint's key of each bound argument, by position."""

    @property
    def ports(self) -> list[Port]:
        return self.inputs + self.outputs

    @property
    def external(self) -> "Entry":
        """With only the ports that the model's caller sees. If all its results are state, they are outputs too."""
        inputs, outputs = ([port for port in side if not port.variable] for side in (self.inputs, self.outputs))
        return dataclasses.replace(self, inputs=inputs, outputs=outputs or self.outputs)

    def sizes_of(self, inputs: Sequence[Array]) -> dict[str, int]:
        """JAX exports only shapes whose variables can be solved for one at a time, each from a linear expression."""
        pairs = (pair for port, array in zip(self.inputs, inputs) for pair in zip(port.shape, array.shape))
        equations = [pair for pair in pairs if dims.is_symbolic(pair[0])]
        sizes: dict[str, int] = {}
        for _ in self.constraints.names:
            for expression, actual in equations:
                if len(unknown := [name for name in dims.variables(expression) if name not in sizes]) == 1:
                    first, second, third = (dims.evaluate(expression, sizes | {unknown[0]: n}) for n in (1, 2, 3))
                    if second - first == third - second != 0:
                        sizes[unknown[0]] = max(1, 1 + int((actual - first) // (second - first)))
        return {**self.example, **sizes}


def variables_of(entries: Sequence[Entry]) -> list[Variable]:
    return list(dict.fromkeys(port.variable for entry in entries for port in entry.inputs if port.variable))


def load(
    name: str, artifact: Artifact, pinned: Mapping[str, int], checkpoint: Mapping[str, Array], limits: Limits
) -> Entry:
    """Call this inside a `workspace`."""
    arguments = _ports(artifact.arguments, artifact, pinned)
    _check_sizes(arguments, limits)
    found = weights.bind(checkpoint, artifact.arguments, [port.shape for port in arguments], artifact.kept)
    bound = {i: np.broadcast_to(np.float32(0), arguments[i].shape) if x is None else x for i, x in found.items()}
    return load_bound(name, artifact, pinned, bound, limits)


def load_bound(
    name: str, artifact: Artifact, pinned: Mapping[str, int], bound: Mapping[int, Array], limits: Limits
) -> Entry:
    """As `load`, with the weights given by position."""
    pinned = {key: size for key, size in pinned.items() if key in artifact.variables}
    arguments, outputs = (_ports(leaves, artifact, pinned) for leaves in (artifact.arguments, artifact.results))
    inputs = [port for port in arguments if port.position not in bound]
    placeholders: dict[str, Value] = {port.name: Input(port.shape, port.dtype) for port in inputs}
    values = [placeholders.get(port.name) or constant(bound[port.position]) for port in arguments]
    imported = import_artifact(artifact, [b.cast(x, port.leaf.dtype) for x, port in zip(values, arguments)], limits)

    results = {port.name: _as_output(x, port) for x, port in zip(imported.results, outputs)}
    program = Program(placeholders, results, imported.stands_for)
    symbolic = [key for key in artifact.variables if key not in pinned]
    constraints = Constraints(symbolic, imported.constraints, [*placeholders.values(), *program.values])
    program, example = dataclasses.replace(program, least_sizes=constraints.least), constraints.near({})
    if example is None:
        reasons = " ".join(constraints.violated(dict.fromkeys(symbolic, 1)))
        raise InvalidOption(
            f"No sizes were found that meet the artifact's constraints. Pin others with `dims`. {reasons}"
        )
    found = imported.ops, imported.obstacles, imported.inner
    return Entry(name, artifact, inputs, outputs, bound, pinned, constraints, example, program, *found)


def load_gradient(entry: Entry, limits: Limits) -> Entry:
    """From the inputs and a cotangent for each output, to the gradient for each float input."""
    if not entry.artifact.has_gradient:
        raise InvalidOption(
            f"The artifact of {entry.artifact.function} holds no gradient. Save it with `serialize(vjp_order=1)`."
        )
    primal, vjp = entry.artifact, entry.artifact.gradient
    taken = [*(leaf.name for leaf in primal.arguments), *(f"{leaf.name}_cotangent" for leaf in primal.results)]
    given = [f"{leaf.name}_gradient" for leaf in primal.arguments]
    arguments, results = (
        tuple(dataclasses.replace(leaf, name=name) for leaf, name in zip(leaves, distinct(names), strict=True))
        for leaves, names in ((vjp.arguments, taken), (vjp.results, given))
    )
    name = "gradient" if entry.name == DEFAULT_SIGNATURE else f"{entry.name}_gradient"
    whole = load_bound(
        name, dataclasses.replace(vjp, arguments=arguments, results=results), entry.pinned, entry.bound, limits
    )
    free = {port.position for port in entry.inputs}
    outputs = [port for port in whole.outputs if port.position in free and port.leaf.jax_dtype != "float0"]
    program = dataclasses.replace(whole.program, outputs={x.name: whole.program.outputs[x.name] for x in outputs})
    return dataclasses.replace(whole, outputs=outputs, program=program)


def _ports(leaves: Sequence[Leaf], artifact: Artifact, pinned: Mapping[str, int]) -> list[Port]:
    sizes = {key: pinned.get(key, dims.variable(key)) for key in artifact.variables}
    return [Port(i, leaf, tuple(dims.evaluate(size, sizes) for size in leaf.shape)) for i, leaf in enumerate(leaves)]


def _as_output(x: Value, port: Port) -> Value:
    with with_origin(x.origin):
        return b.cast(x, port.dtype)


def _check_sizes(ports: Sequence[Port], limits: Limits) -> None:
    for port in (port for port in ports if dims.is_static(port.shape)):
        if min(port.shape, default=0) < 0:
            raise InvalidOption(f"With these `dims`, {port.name} has the shape {list(port.shape)}. Pin larger sizes.")
        if dims.product(port.shape) * port.dtype.itemsize > limits.tensor_bytes:
            raise LimitExceeded(
                f"{port.name} is a {port.dtype}{list(port.shape)}, which is over the limit of {limits.tensor_bytes} "
                "bytes for one array. Export the function for smaller shapes."
            )
