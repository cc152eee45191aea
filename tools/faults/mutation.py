"""Mutants: small changes to the syntax tree of one function of the compiler."""

import ast
import contextlib
import copy
import dataclasses
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_PACKAGES = [f"jax2tflite.emitter.{name}" for name in ("lowering", "ir.simplify", "passes", "targets")]
_DECLARING = ("rule", "fusion", "lowers", "lowers_function")
_NOT_REWRITES = (".check", ".limits", ".runtime", ".worker", "registry", "refusals", "driver", "stages")


def _both_ways(*pairs: tuple[Any, Any]) -> dict[Any, Any]:
    return {**dict(pairs), **{second: first for first, second in pairs}}


_OPERATORS = _both_ways(
    *((ast.Lt, ast.LtE), (ast.Gt, ast.GtE), (ast.Eq, ast.NotEq), (ast.Add, ast.Sub), (ast.Mult, ast.Div)),
    *((ast.BitAnd, ast.BitOr), (ast.FloorDiv, ast.Mod), (ast.LShift, ast.RShift)),
)
_NAMES = _both_ways(
    *(("minimum", "maximum"), ("Minimum", "Maximum"), ("min", "max"), ("floor", "ceil"), ("real", "imag")),
    *(("sin", "cos"), ("equal", "not_equal"), ("any", "all"), ("low", "high"), ("start", "stop"), ("x", "y")),
    *(("yes", "no"), ("Relu", "Relu6"), ("left", "right")),
)
_GUARDS = {"abs": [0], "clip": [0], "where": [1, 2], "maximum": [0], "minimum": [0], "reverse": [0], "conj": [0]}
"""Calls that may be left out, with the operands that can stand in their place."""

Line = tuple[str, int]


@dataclasses.dataclass(frozen=True)
class Target:
    function: FunctionType
    tree: ast.FunctionDef

    @property
    def name(self) -> str:
        return f"{self.function.__module__.removeprefix('jax2tflite.emitter.')}.{self.tree.name}"

    @property
    def is_rule(self) -> bool:
        """Whether it is declared as a rule or a lowering. The others are their helpers, and whole passes."""
        return any(ast.unparse(each).partition("(")[0] in _DECLARING for each in self.tree.decorator_list)

    def mutants(self) -> list["Mutant"]:
        nodes = enumerate(_nodes(self.tree))
        return [Mutant(self, i, node, new) for i, node in nodes if isinstance(node, ast.expr) for new in _changes(node)]


@dataclasses.dataclass(frozen=True)
class Mutant:
    target: Target
    position: int
    old: ast.expr
    new: ast.expr

    @property
    def line(self) -> Line:
        return self.target.function.__code__.co_filename, self.old.lineno

    def __str__(self) -> str:
        return f"{self.target.name}:{self.old.lineno}: {ast.unparse(self.old):.70} -> {ast.unparse(self.new):.70}"

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Replaces the function's code in place, so that every table that holds the function runs the mutant."""
        tree = copy.deepcopy(self.target.tree)
        old, new = _nodes(tree)[self.position], self.new

        class Replace(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> ast.AST:
                return new if node is old else self.generic_visit(node)

        Replace().visit(tree)
        module = ast.fix_missing_locations(ast.Module([tree], []))
        codes = compile(module, self.line[0], "exec").co_consts
        function, original = self.target.function, self.target.function.__code__
        function.__code__ = next(x for x in codes if isinstance(x, CodeType) and x.co_name == tree.name)
        try:
            yield
        finally:
            function.__code__ = original
            for each in vars(sys.modules[function.__module__]).values():
                getattr(each, "cache_clear", lambda: None)()


def targets() -> list[Target]:
    found = []
    for module in _modules():
        for tree in ast.parse(Path(inspect.getfile(module)).read_text()).body:
            if isinstance(tree, ast.FunctionDef):
                declared = getattr(module, tree.name)
                found.append(Target(inspect.unwrap(getattr(declared, "function", declared)), tree))
    return found


def lines_run_by(work: Callable[[], object]) -> set[Line]:
    lines: set[Line] = set()
    watch, tool = sys.monitoring, sys.monitoring.COVERAGE_ID

    def note(code: CodeType, line: int) -> object:
        lines.add((code.co_filename, line))
        return watch.DISABLE

    watch.use_tool_id(tool, "mutants")
    watch.register_callback(tool, watch.events.LINE, note)
    watch.set_events(tool, watch.events.LINE)
    watch.restart_events()
    try:
        work()
    finally:
        watch.set_events(tool, 0)
        watch.free_tool_id(tool)
    return lines


def _modules() -> Iterator[ModuleType]:
    for package in map(importlib.import_module, _PACKAGES):
        for each in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not each.ispkg and not each.name.endswith(_NOT_REWRITES):
                yield importlib.import_module(each.name)


def _nodes(function: ast.FunctionDef) -> list[ast.AST]:
    """The nodes of the function's body, without `match` patterns, which allow only some expressions."""
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    in_patterns = {inner for node in nodes if isinstance(node, ast.pattern) for inner in ast.walk(node)}
    return [node for node in nodes if node not in in_patterns]


def _changes(node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.Constant(value=bool(truth)):
            return [ast.Constant(not truth)]
        case ast.Constant(value=int(number)):
            return [ast.Constant(number + 1), ast.Constant(number - 1)]
        case ast.Constant(value=float(number)):
            return [ast.Constant(number * 1.02), ast.Constant(number * 10)]
        case ast.Compare(left, [op], right) if type(op) in _OPERATORS:
            return [ast.Compare(left, [_OPERATORS[type(op)]()], right)]
        case ast.BinOp(left, op, right):
            swapped = [ast.BinOp(left, _OPERATORS[type(op)](), right)] if type(op) in _OPERATORS else []
            return [*swapped, left]
        case ast.BoolOp(op, values):  # a condition is forgotten
            rests = (values[:i] + values[i + 1 :] for i in range(len(values)))
            return [ast.BoolOp(op, rest) if rest[1:] else rest[0] for rest in rests]
        case ast.UnaryOp(_, operand):
            return [operand]
        case ast.IfExp(_, yes, no):
            return [yes, no]
        case ast.Name(name, ast.Load()) if name in _NAMES:
            return [ast.Name(_NAMES[name], ast.Load())]
        case ast.Attribute(owner, name, ast.Load()) if name in _NAMES:
            return [ast.Attribute(owner, _NAMES[name], ast.Load())]
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands) if name in _GUARDS:
            return [x for i, x in enumerate(operands) if i in _GUARDS[name] and not isinstance(x, ast.Starred)]
    return []
