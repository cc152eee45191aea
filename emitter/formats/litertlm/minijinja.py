"""Writes a parsed Jinja template in the dialect of LiteRT-LM's MiniJinja, with the same meaning.

That dialect has no Python methods, no `break` or `continue`, and its own idea of `none`. The runtime also edits a
template's source with regular expressions, and keeps a last newline that Jinja drops. So all text is written as string
literals, with no whitespace between the tags.
"""

import itertools
import json
import re
from collections.abc import Iterable

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from jax2tflite.files.chat_templates import JINJA

_METHODS = {
    **{(name, 0): f"({{0}}|{name})" for name in ("upper", "lower", "capitalize", "lstrip", "rstrip")},
    **{(name, 1): f"({{0}}|{name}({{1}}))" for name in ("lstrip", "rstrip")},
    ("strip", 0): "({0}|trim)",
    ("strip", 1): "({0}|trim({1}))",
    ("split", 0): "({0}|split|list)",
    ("split", 1): "({0}|split({1})|list)",
    ("split", 2): "({0}|split({1}, {2})|list)",
    ("splitlines", 0): "({0}|lines)",
    ("replace", 2): "({0}|replace({1}, {2}))",
    ("join", 1): "({1}|join({0}))",
    ("count", 1): "((({0}|split({1})|list|length) - 1) if {0} is string else ({0}|select('eq', {1})|list|length))",
    ("find", 1): "(({0}|split({1})|first|length) if {1} in {0} else -1)",
    ("startswith", 1): "({0} is startingwith({1}))",
    ("endswith", 1): "({0} is endingwith({1}))",
    ("get", 1): "({0}[{1}] if {1} in {0} else none)",
    ("get", 2): "({0}[{1}] if {1} in {0} else {2})",
    ("items", 0): "({0}|items|list)",
    ("keys", 0): "({0}|list)",
    ("values", 0): "({0}|items|map('last')|list)",
}
"""By name and number of arguments. The object is {0}."""
_TESTS = {
    "none": "({0} == none)",
    "iterable": "({0} != none and {0} is iterable)",
    "sequence": "({0} is sequence or {0} is string or {0} is mapping)",
}
_FILTERS = {
    *("abs", "batch", "capitalize", "count", "d", "default", "dictsort", "first", "float", "format", "groupby"),
    *("indent", "int", "items", "join", "last", "length", "list", "lower", "map", "max", "min", "reject"),
    *("rejectattr", "replace", "reverse", "round", "safe", "select", "selectattr", "slice", "sort", "string", "sum"),
    *("title", "tojson", "trim", "unique", "upper"),
}
_COMPARISONS = {"eq": "==", "ne": "!=", "gt": ">", "gteq": ">=", "lt": "<", "lteq": "<=", "in": "in", "notin": "not in"}


class Untranslatable(Exception):
    """Names a construct that MiniJinja lacks."""


class Restriction(NodeTransformer):
    """Removes what MiniJinja lacks. A method or a filter becomes an error, since many are reached only with tools."""

    def __init__(self) -> None:
        self._names = (f"loop_state_{number}" for number in itertools.count())

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        """`break` and `continue` set flags, which the rest of the body tests."""
        self.generic_visit(node)
        if not node.find((nodes.Break, nodes.Continue)):  # type: ignore[arg-type]
            return [node]
        state = next(self._names)
        (start,) = JINJA.parse(f"{{% set {state} = namespace(is_running=true, is_left=false) %}}").body
        (resume,) = JINJA.parse(f"{{% set {state}.is_running = not {state}.is_left %}}").body
        node.body = [resume, _if_running(state, node.body)]
        return [start, node]

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        match self.generic_visit(node):
            case nodes.Call(node=nodes.Getattr(node=nodes.Name(name="loop"))):
                return node
            case nodes.Call(node=nodes.Getattr(attr=name)) if node.kwargs or (name, len(node.args)) not in _METHODS:
                return _error(f"the method `{name}` with these arguments", node)
        return node

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        if node.name == "tojson":
            node.kwargs = [x for x in node.kwargs if (x.key, x.value) != ("ensure_ascii", nodes.Const(False))]
            return _error("arguments for `tojson`", node) if node.args or node.kwargs else node
        return node if node.name in _FILTERS else _error(f"the filter `{node.name}`", node)


def _if_running(state: str, body: list[nodes.Node]) -> nodes.Node:
    return nodes.If(nodes.Getattr(nodes.Name(state, "load"), "is_running", "load"), _with_flags(state, body), [], [])


def _with_flags(state: str, body: list[nodes.Node]) -> list[nodes.Node]:
    for at, node in enumerate(body):
        if isinstance(node, nodes.Break | nodes.Continue):
            flags = {"is_running": False, "is_left": isinstance(node, nodes.Break)}
            return body[:at] + [nodes.Assign(nodes.NSRef(state, name), nodes.Const(x)) for name, x in flags.items()]
        if isinstance(node, nodes.If) and node.find((nodes.Break, nodes.Continue)):  # type: ignore[arg-type]
            for branch in (node, *node.elif_):
                branch.body, branch.else_ = _with_flags(state, branch.body), _with_flags(state, branch.else_)
            return [*body[: at + 1], _if_running(state, body[at + 1 :])]
    return body


def _error(what: str, node: nodes.Node) -> nodes.Node:
    message = nodes.Const(f"LiteRT-LM lacks {what}, in line {node.lineno}")
    return nodes.Call(nodes.Name("raise_exception", "load"), [message], [], None, None).set_lineno(node.lineno)


def literal(value: object) -> str:
    if not isinstance(value, str):
        return "none" if value is None else json.dumps(value)
    # Escaped, so that the runtime's regular expressions find no method or tag in it.
    return re.sub(r"[(%]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))


def statements(body: Iterable[nodes.Node]) -> str:
    return "".join(map(_statement, body))


def _tag(*words: str) -> str:
    return f"{{% {' '.join(filter(None, words))} %}}"


def _statement(node: nodes.Node) -> str:
    match node:
        case nodes.Output(nodes=parts):
            return "".join(f"{{{{ {_expression(x)} }}}}" for x in parts)
        case nodes.If():
            branches = zip(["if", *["elif"] * len(node.elif_)], [node, *node.elif_])
            tested = "".join(_tag(word, _expression(x.test)) + statements(x.body) for word, x in branches)
            return tested + _otherwise(node.else_) + _tag("endif")
        case nodes.For():
            condition = f"if {_expression(node.test)}" if node.test else ""
            head = _tag(
                "for", _target(node.target), "in", _expression(node.iter), condition, "recursive" * node.recursive
            )
            # MiniJinja would carry the variables that one iteration sets into the next.
            return (
                head + _tag("with") + statements(node.body) + _tag("endwith") + _otherwise(node.else_) + _tag("endfor")
            )
        case nodes.Assign():
            return _tag("set", _target(node.target), "=", _expression(node.node))
        case nodes.AssignBlock(filter=None):
            return _tag("set", _target(node.target)) + statements(node.body) + _tag("endset")
        case nodes.FilterBlock(filter=nodes.Filter(node=None) as applied):
            return _tag("filter", applied.name + _arguments(applied)) + statements(node.body) + _tag("endfilter")
        case nodes.Macro():
            defaults = [""] * (len(node.args) - len(node.defaults)) + [f"={_expression(x)}" for x in node.defaults]
            parameters = ", ".join(x.name + default for x, default in zip(node.args, defaults))
            return _tag("macro", f"{node.name}({parameters})") + statements(node.body) + _tag("endmacro")
        case nodes.With():
            pairs = (f"{_target(name)} = {_expression(x)}" for name, x in zip(node.targets, node.values))
            return _tag("with", ", ".join(pairs)) + statements(node.body) + _tag("endwith")
    raise Untranslatable(f"{type(node).__name__} in line {node.lineno}")


def _otherwise(body: list[nodes.Node]) -> str:
    return _tag("else") + statements(body) if body else ""


def _target(node: nodes.Node) -> str:
    match node:
        case nodes.Tuple(items=items):
            return f"({', '.join(map(_target, items))})"
        case nodes.NSRef(name=name, attr=attribute):
            return f"{name}.{attribute}"
    return _expression(node)


def _arguments(node: nodes.Call | nodes.Filter | nodes.Test) -> str:
    given = [*map(_expression, node.args), *(f"{x.key}={_expression(x.value)}" for x in node.kwargs)]
    given += [stars + _expression(x) for stars, x in (("*", node.dyn_args), ("**", node.dyn_kwargs)) if x]
    return f"({', '.join(given)})" if given or isinstance(node, nodes.Call) else ""


def _expression(node: nodes.Node) -> str:
    """In parentheses where it has an operator, since the dialects' precedences differ."""
    match node:
        case nodes.Const(value=value) | nodes.TemplateData(data=value):
            return literal(value)
        case nodes.Name(name=name):
            return name
        case nodes.List(items=items) | nodes.Tuple(items=items):
            return f"[{', '.join(map(_expression, items))}]"
        case nodes.Dict(items=pairs):
            return f"({{ {', '.join(f'{_expression(x.key)}: {_expression(x.value)}' for x in pairs)} }})"
        case nodes.Getattr():
            return f"{_expression(node.node)}.{node.attr}"
        case nodes.Getitem():
            return f"{_expression(node.node)}[{_expression(node.arg)}]"
        case nodes.Slice():
            return ":".join(_expression(x) if x else "" for x in (node.start, node.stop, *filter(None, [node.step])))
        case nodes.BinExpr():
            return f"({_expression(node.left)} {node.operator} {_expression(node.right)})"
        case nodes.Neg() | nodes.Not():
            return f"({node.operator} {_expression(node.node)})"
        case nodes.Concat(nodes=parts):
            return f"({' ~ '.join(map(_expression, parts))})"
        case nodes.Compare():
            sides = [_expression(x) for x in (node.expr, *(each.expr for each in node.ops))]
            steps = zip(sides, node.ops, sides[1:])
            return f"({' and '.join(f'({left} {_COMPARISONS[x.op]} {right})' for left, x, right in steps)})"
        case nodes.CondExpr():
            other = f" else {_expression(node.expr2)}" if node.expr2 else ""
            return f"({_expression(node.expr1)} if {_expression(node.test)}{other})"
        case nodes.Filter(node=nodes.Expr() as operand):
            return f"({_expression(operand)}|{node.name}{_arguments(node)})"
        case nodes.Test(name=name) if name in _TESTS:
            return _TESTS[name].format(_expression(node.node))
        case nodes.Test():
            return f"({_expression(node.node)} is {node.name}{_arguments(node)})"
        case nodes.Call(node=nodes.Getattr(node=operand, attr=name)) if (name, len(node.args)) in _METHODS:
            return _method(name, operand, node.args)
        case nodes.Call():
            return _expression(node.node) + _arguments(node)
    raise Untranslatable(f"{type(node).__name__} in line {node.lineno}")


def _method(name: str, operand: nodes.Node, arguments: list[nodes.Expr]) -> str:
    if name in ("startswith", "endswith") and isinstance(arguments[0], nodes.Tuple):
        return f"({' or '.join(_method(name, operand, [x]) for x in arguments[0].items)})"
    return _METHODS[name, len(arguments)].format(*map(_expression, (operand, *arguments)))
