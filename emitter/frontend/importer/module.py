"""Interprets a module on values: calls are inlined, and each op goes to its rule."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import ChainMap, Counter
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from jax2tflite.emitter import lowering
from jax2tflite.emitter.frontend.artifact import Artifact
from jax2tflite.emitter.frontend.artifact.names import symbols
from jax2tflite.emitter.frontend.importer import attributes
from jax2tflite.emitter.frontend.importer.limits import check_count, check_depth, check_inlined_size
from jax2tflite.emitter.frontend.importer.sites import Site
from jax2tflite.emitter.ir import BOOL, I32, Value, b, constant, dims, with_origin
from jax2tflite.emitter.ir.ops import Sizes, Unknown
from jax2tflite.emitter.lowering.registry import FUNCTIONS, RULES, Mesh, ResultType, Rule, Unlowerable
from jax2tflite.schemas import InvalidArtifact, LimitExceeded, Limits, Obstacle
from jax2tflite.schemas.problem import Refusal

Scope = MutableMapping[Any, Value]

_CONFIGURATIONS = ("composite_attributes", "mhlo.attributes", "mhlo.backend_config", "backend_config")


@dataclasses.dataclass
class Imported:
    results: list[Value] = dataclasses.field(default_factory=list)
    stands_for: dict[Hashable, Value] = dataclasses.field(default_factory=dict)
    """By (site, result number), for the ops outside regions."""
    inner: dict[tuple[tuple[int, ...], int], tuple[Site, Value]] = dataclasses.field(default_factory=dict)
    """For the ops in loops and branches, by (index, result number). A loop's state has the index of its region."""
    constraints: list[tuple[Value, str]] = dataclasses.field(default_factory=list)
    """The conditions on the symbolic dimensions, each with JAX's message for a violation."""
    ops: Counter[str] = dataclasses.field(default_factory=Counter)
    obstacles: list[Obstacle] = dataclasses.field(default_factory=list)


def import_artifact(artifact: Artifact, arguments: Sequence[Value], limits: Limits) -> Imported:
    """Lower the artifact on these arguments. An op that does not convert is noted, and the walk goes on."""
    importer = _Importer(artifact, limits)
    check_inlined_size(importer.functions, limits)
    main = importer.functions["main"].regions[0].blocks[0]
    given = [constant(artifact.platforms.index(artifact.platform), I32)] if len(artifact.platforms) > 1 else []
    tokens = len(main.arguments) - len(given) - len(artifact.kept)
    given += [constant(False, BOOL)] * tokens + [arguments[i] for i in artifact.kept]
    importer.check_types(given, main.arguments)
    results = importer.run(main, given, {}, _Place())[tokens:]
    if [x.dtype for x in results] != [leaf.dtype for leaf in artifact.results]:
        raise InvalidArtifact("The artifact is corrupted: its module and its results disagree. Export it again.")
    importer.found.results = results
    return importer.found


class _Place(NamedTuple):
    path: tuple[int, ...] = ()
    call: Site | None = None
    first_call: Site | None = None
    depth: int = 0
    in_region: bool = False
    is_traced: bool = True
    """Whether all regions around it are those of loops and branches, whose ops are built once."""
    on_arrays: bool = False
    """Whether ops that are written for scalars run on arrays, element by element."""
    is_per_device: bool = False
    """Whether it is inside a `shard_map`, whose body is built for each device."""

    def inside(self, op: str) -> _Place:
        """The place of that op's regions."""
        is_traced = self.is_traced and op in ("while", "case")
        is_per_device = self.is_per_device or op == "sdy.manual_computation"
        return self._replace(depth=self.depth + 1, in_region=True, is_traced=is_traced, is_per_device=is_per_device)


@dataclasses.dataclass
class _Region:
    """See `lowering.registry.Region`."""

    importer: _Importer
    block: Any
    scope: Scope
    place: _Place
    owner: Site | None = None

    def __call__(self, *arguments: Value) -> list[Value]:
        stretched = any(
            x.rank != len(attributes.result_type(own.type).shape) for x, own in zip(arguments, self.block.arguments)
        )
        place = self.place._replace(on_arrays=self.place.on_arrays or stretched)
        if self.owner and place.is_traced:
            self.importer.found.inner.update(((place.path, i), (self.owner, x)) for i, x in enumerate(arguments))
        return self.importer.run(self.block, arguments, ChainMap({}, self.scope), place)

    def returns_argument(self, position: int) -> bool:
        return bool(self.block.operations[-1].operands[position] == self.block.arguments[position])


class _Importer:
    def __init__(self, artifact: Artifact, limits: Limits) -> None:
        self.artifact, self.limits = artifact, limits
        self.found = Imported()
        self.functions = symbols(artifact.module, "func.func")
        self.meshes = {name: op.attributes["mesh"] for name, op in symbols(artifact.module, "sdy.mesh").items()}
        self.first_calls: dict[str, Site] = {}
        self.size_calls: dict[tuple[Any, ...], list[Value]] = {}
        self.visits = 0
        self.result_type = functools.cache(attributes.result_type)

    def check_types(self, values: Sequence[Value], parameters: Sequence[Any]) -> None:
        wanted = [attributes.result_type(x.type) for x in parameters]
        if len(values) != len(wanted) or not all(_fits(*pair) for pair in zip(values, wanted)):
            raise InvalidArtifact("The artifact is corrupted: its module and its arguments disagree. Export it again.")

    def run(self, block: Any, arguments: Sequence[Value], scope: Scope, place: _Place) -> list[Value]:
        check_depth(place.depth, self.limits)
        scope.update(zip(block.arguments, arguments))
        *steps, last = (view.operation for view in block.operations)
        self.visits += len(steps) * (self.artifact.devices if place.is_per_device else 1)
        check_count(self.visits, self.limits)  # a region may be built many times
        for position, op in enumerate(steps):
            site = Site(_name(op), (*place.path, position), op.location, place.call, place.first_call)
            with with_origin(site):
                results = self._results(op, site, scope, place)
            scope.update(zip(op.results, results, strict=True))
            if not place.in_region:
                self.found.stands_for.update(((site, i), x) for i, x in enumerate(results))
            elif place.is_traced:
                self.found.inner.update(((site.index, i), (site, x)) for i, x in enumerate(results))
        return [scope[x] for x in last.operands]

    def _results(self, op: Any, site: Site, scope: Scope, place: _Place) -> list[Value]:
        operands = [scope[x] for x in op.operands]
        if site.op != "call":
            self.found.ops[site.op] += 1
        types = [ResultType((), BOOL)] * len(op.results)
        try:
            types = [self.result_type(x.type) for x in op.results]
            results = self._lowered(op, site, operands, types, scope, place)
        except Unlowerable as reason:
            self.found.obstacles.append(Obstacle(op=site.op, reason=str(reason), source=site.source))
            return [_unknown(each) for each in types]
        except Exception as error:
            if self.found.obstacles and isinstance(error, ValueError | TypeError | IndexError):
                return [_unknown(each) for each in types]  # caused by the placeholder for an earlier obstacle
            if not isinstance(error, Refusal) and not hasattr(error, "__notes__"):
                # The note ends the traceback, and its last line is what the user is told.
                error.add_note(f"{error!r}, on {site.op} at {site.source}")
            raise
        for x in results:
            if dims.is_static(x.shape) and x.size * x.dtype.itemsize > self.limits.tensor_bytes:
                raise LimitExceeded(
                    f"{site.op} at {site.source} makes a {x.dtype}{list(x.shape)}, which is over the limit of "
                    f"{self.limits.tensor_bytes} bytes for one array. Export the function for smaller shapes."
                )
        if place.on_arrays:
            return list(results)
        return [_conformed(x, each) for x, each in zip(results, types, strict=True)]

    def _lowered(
        self, op: Any, site: Site, operands: list[Value], types: list[ResultType], scope: Scope, place: _Place
    ) -> Sequence[Value]:
        if site.op == "call":
            return self._call(op.attributes["callee"].value, site, operands, place)
        if site.op == "shape_assertion":
            self.found.constraints.append((operands[0], _message(op, operands[1:])))
            return []
        if place.on_arrays and (site.op == "while" or any(each.shape for each in types)):
            raise Unlowerable(
                "The body of a reduction, scatter or sort may use only scalars, and no loop. Simplify it."
            )
        if place.on_arrays and site.op in ("reshape", "broadcast_in_dim"):
            return operands
        rule = RULES.get(site.op)
        if rule is None and "decomposition" not in op.attributes:
            raise Unlowerable(lowering.why_not(site.op))
        inside = place.inside(site.op)
        regions = [
            _Region(self, region.blocks[0], scope, inside._replace(path=(*site.index, i)), site)
            for i, region in enumerate(op.regions)
        ]
        mesh = Mesh(self.artifact.devices, self.meshes, place.is_per_device)
        given = {"regions": regions, "types": types, "mesh": mesh}
        results = rule(operands, _Options(self, op, rule, site, inside, **given)) if rule else None
        if results is None:
            return self._call(op.attributes["decomposition"].value, site, operands, place)
        return results

    def _call(self, name: str, site: Site, operands: Sequence[Value], place: _Place) -> list[Value]:
        """JAX computes a size anew wherever it needs one, so a deep model repeats such calls thousands of times."""
        is_on_sizes = any(isinstance(x, Sizes) for x in operands) and all(map(_is_size, operands))
        if is_on_sizes and (key := (name, *operands)) in self.size_calls:
            return self.size_calls[key]
        results = self._inlined(name, site, operands, place)
        if is_on_sizes and all(map(_is_size, results)):
            self.size_calls[key] = results
        return results

    def _inlined(self, name: str, site: Site, operands: Sequence[Value], place: _Place) -> list[Value]:
        first_call = self.first_calls.setdefault(name, site)
        inside = place._replace(path=site.index, call=site, first_call=first_call, depth=place.depth + 1)
        block = self.functions[name].regions[0].blocks[0]
        if shortcut := FUNCTIONS.get(re.sub(r"_\d+$", "", name)):
            apart = inside._replace(in_region=True, is_traced=False)
            results = shortcut(_Region(self, block, {}, apart), *operands)
            if results is not None:
                return list(results)
        return self.run(block, operands, {}, inside)


class _Options(dict[str, Any]):
    """The keyword arguments that a rule asks for."""

    def __init__(self, importer: _Importer, op: Any, rule: Rule, site: Site, inside: _Place, **given: Any) -> None:
        present = op.attributes
        if op.name in ("stablehlo.custom_call", "stablehlo.composite"):
            for name in _CONFIGURATIONS:
                if name in present and isinstance(configuration := attributes.to_python(present[name]), dict):
                    given = configuration | given
            called = attributes.to_python(present["called_computations"]) if "called_computations" in present else ()
            blocks = (importer.functions[name].regions[0].blocks[0] for name in called)
            given["regions"] += [_Region(importer, block, {}, inside) for block in blocks]
        given |= {"name": site.op}
        for keyword in rule.keywords:
            if keyword in given:
                self[keyword] = given[keyword]
            elif site.op == "constant":
                self[keyword] = attributes.constant_data(op, importer.artifact)
            elif keyword in present:
                self[keyword] = attributes.to_python(present[keyword])


def _name(op: Any) -> str:
    """`add` for stablehlo.add, and for a composite or a custom call the name of what it calls."""
    attribute = {"stablehlo.custom_call": "call_target_name", "stablehlo.composite": "name"}.get(op.name)
    if attribute:
        return str(attributes.to_python(op.attributes[attribute]))
    return str(op.name.removeprefix("stablehlo.").removeprefix("func."))


def _message(op: Any, sizes: Sequence[Value]) -> str:
    if "error_message" not in op.attributes:
        raise InvalidArtifact("The artifact is corrupted: a check of its shapes has no message. Export it again.")
    text = op.attributes["error_message"].value.split(" Using the following")[0]
    values: Mapping[str, Any] = {str(i): x.known for i, x in enumerate(sizes)}
    return re.sub(r"\{(\d+)\}", lambda match: str(values.get(match[1])), text)


def _is_size(x: Value) -> bool:
    return not x.rank and x.known is not None


def _fits(x: Value, wanted: ResultType) -> bool:
    sizes = zip(x.shape, wanted.shape)
    same_sizes = all(want is None or dims.is_symbolic(have) or have == want for have, want in sizes)
    return x.dtype == wanted.dtype and x.rank == len(wanted.shape) and same_sizes


def _conformed(x: Value, wanted: ResultType) -> Value:
    """The module may know a size that came out symbolic here, through a constraint. Any other difference is a bug."""
    if x.shape == wanted.shape and x.dtype == wanted.dtype:
        return x
    if not _fits(x, wanted):
        raise TypeError(f"{x} was made where the module has {wanted}")
    return b.reshape(x, (have if want is None else want for have, want in zip(x.shape, wanted.shape)))


def _unknown(wanted: ResultType) -> Value:
    shape = tuple(dims.variable("unknown") if size is None else size for size in wanted.shape)
    return Unknown(shape, wanted.dtype)
