"""The user's own names for arguments and results."""

import ast
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxlib.mlir import ir

from jax2tflite.schemas.signature import RENAMED_INPUTS

_STEP = re.compile(r"""\[(?P<text>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\]|\[<flat index (\d+)>\]|\[(\w+)\]|\.?(\w+)""")


class LeafPath(NamedTuple):
    argument: tuple[str, ...]
    """Tells apart the function's arguments. Empty for a result."""
    root: tuple[str, ...]
    """The argument's own name. Empty for a result, and where the artifact does not have it."""
    keys: tuple[str, ...]
    """The way down the argument's or the result's pytree."""


def symbols(module: Any, kind: str) -> dict[str, Any]:
    """The module's ops of one kind, by name."""
    return {op.attributes["sym_name"].value: op for op in module.body if op.operation.name == kind}


def main_function(module: Any) -> Any:
    """The function that was traced. Its last parameters are the arguments that it uses."""
    functions = symbols(module, "func.func")
    return functions.get("_wrapped_jax_export_main") or functions["main"]


def paths(
    module: Any, kept: Sequence[int], in_tree: Sequence[tuple[str, ...]], out_tree: Sequence[tuple[str, ...]]
) -> tuple[list[LeafPath], list[LeafPath]]:
    """The trees give every leaf's path, by index in a class. The module names the leaves that it uses, by field."""
    main = main_function(module)
    parameters = list(main.regions[0].blocks[0].arguments)
    written = dict(zip(reversed(kept), (_steps(_label(x.location)) for x in reversed(parameters))))

    # The input tree is (args, kwargs), so two steps lead to an argument.
    roots = {path[:2]: path[1:2] for path in in_tree if path[0] == "1"}
    keys = {i: path[2:] for i, path in enumerate(in_tree)}
    for i, steps in written.items():
        depth = len(steps) - len(keys[i])
        if depth > 0:
            roots[in_tree[i][:2]], keys[i] = steps[:depth], steps[depth:]
    arguments = [LeafPath(path[:2], roots.get(path[:2], ()), keys[i]) for i, path in enumerate(in_tree)]

    attributes = main.attributes.get("res_attrs") or []
    labels = [each["jax.result_info"].value for each in attributes if "jax.result_info" in each]
    found = [_steps(label.removeprefix("result")) for label in labels] if len(labels) == len(out_tree) else out_tree
    return arguments, [LeafPath((), (), steps) for steps in found]


def leaf_names(leaves: Sequence[LeafPath], fallback: str) -> list[str]:
    """Distinct names, of word characters only."""

    def joined(position: int, path: LeafPath) -> str:
        name = re.sub(r"\W+", "_", "_".join(path.root + path.keys))
        is_named = re.search(r"[^\d_]", name) and (path.root or not path.argument)
        if not is_named:
            return f"{fallback}_{position}"
        return RENAMED_INPUTS.get(name, name) if path.argument else name

    return distinct([joined(*each) for each in enumerate(leaves)])


def distinct(names: list[str]) -> list[str]:
    """Names that clash get their position as a suffix."""
    while clashes := {name for name, count in Counter(names).items() if count > 1}:
        names = [f"{name}_{position}" if name in clashes else name for position, name in enumerate(names)]
    return names


def _label(location: Any) -> str:
    return str(location.name_str) if isinstance(location, ir.NameLoc) else ""


def _steps(label: str) -> tuple[str, ...]:
    """`batch['left'][0].x` has the steps batch, left, 0 and x."""
    return tuple(
        ast.literal_eval(step["text"]) if step["text"] else step[step.lastindex or 0] for step in _STEP.finditer(label)
    )
