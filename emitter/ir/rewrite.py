"""Rewrite rules, and the engine that applies them.

A rule is a function from a value to an equal one, or to None if it does not apply. The annotation of its parameter
says which ops it is tried on. As keyword-only parameters it may ask for `uses`, `facts`, the `program`, the `original`
value in that program (only with `once`), and whatever else its pass provides.
"""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from types import ModuleType
from typing import Any

from jax2tflite.emitter.ir.analysis import Analysis
from jax2tflite.emitter.ir.program import Program, translate
from jax2tflite.emitter.ir.value import Value, walk

Uses = Callable[[Value], int]
"""The use count of a value: how many operands and outputs refer to it."""


@dataclasses.dataclass(eq=False)
class Rule:
    function: Callable[..., Value | None]
    ops: Any
    keywords: tuple[str, ...]
    absorbs: bool
    applied: int = 0
    """How often the rule has fired in this process. The tests require each rule to fire somewhere."""

    @property
    def name(self) -> str:
        return f"{self.function.__module__.rpartition('.')[2]}.{self.function.__name__}"


class RuleLoop(RecursionError):
    """Raised when rules keep rewriting their own results. It counts each rule's frames as the stack unwinds."""

    def __init__(self) -> None:
        self.rules = Counter[str]()

    @classmethod
    def through(cls, error: RecursionError, rule: Rule) -> "RuleLoop":
        loop = error if isinstance(error, cls) else cls()
        loop.rules[rule.name] += 1
        return loop

    def __str__(self) -> str:
        most = max(self.rules.values())
        return "these rules never reach a fixed point: " + ", ".join(
            name for name, n in self.rules.items() if 4 * n >= most
        )


def rule(function: Callable[..., Value | None], absorbs: bool = False) -> Rule:
    first, *keywords = inspect.signature(function, eval_str=True).parameters.values()
    return Rule(function, first.annotation, tuple(each.name for each in keywords), absorbs)


def fusion(function: Callable[..., Value | None]) -> Rule:
    """A rule whose result absorbs the ops that feed the node. It applies only if those have no other users."""
    return rule(function, absorbs=True)


class Rules:
    """A set of rules, which is called to rewrite a program. A module stands for all its rules, in order.

    Rules apply in topological order, to a fixed point. With `once`, each value is rewritten at most once.
    """

    def __init__(self, *sources: Rule | ModuleType, once: bool = False) -> None:
        members = (x for each in sources for x in ([each] if isinstance(each, Rule) else vars(each).values()))
        rules, self._once = [x for x in members if isinstance(x, Rule)], once
        self._for: Callable[[Any], list[Rule]] = cache(lambda op: [x for x in rules if issubclass(op, x.ops)])

    def first(
        self, node: Value, given: Mapping[str, Any] = {}, then: Callable[[Value], Value] | None = None
    ) -> Value | None:
        """Apply the first rule that matches `node`, and pass its result through `then`. None if none matches."""
        for each in self._for(type(node)):
            try:
                found = each.function(node, **({name: given[name] for name in each.keywords} if each.keywords else {}))
                if found and found is not node and (not each.absorbs or _is_only_user(node, found, given["uses"])):
                    each.applied += 1
                    return then(found) if then else found
            except RecursionError as error:
                raise RuleLoop.through(error, each) from None
        return None

    def __call__(self, program: Program, **given: Any) -> Program:
        if not any(map(self._for, set(map(type, program.values)))):
            return program
        before, after, final = program.uses, dict[Value, int](), dict[Value, Value]()
        facts = Analysis(program)
        given |= {"program": program, "facts": facts, "uses": lambda x: after.get(x) or 1}

        def fixpoint(value: Value) -> Value:
            for node in walk([value], final.__contains__):
                rebuilt = node.on([final[x] for x in node.inputs])
                final[node] = (self.first(node, given, fixpoint) or node) if rebuilt is node else fixpoint(rebuilt)
            return final[value]

        def visit(node: Value, inputs: list[Value]) -> Value:
            value = node.on(inputs)
            facts.originals[value] = node
            if not self._once:
                if value is node and node not in final:  # its inputs are final, so no walk is needed
                    final[node] = self.first(node, given, fixpoint) or node
                value = final.get(value) or fixpoint(value)
            elif type(value) is type(node) and self._for(type(node)):  # otherwise it was simplified to an earlier value
                value = self.first(value, given | {"original": node}) or value
            # A value that replaces its own user loses that use, and inherits the user's uses.
            after[value] = after.get(value, 0) + before[node] - inputs.count(value)
            facts.originals[value] = node
            return value

        return translate(program, visit)


def _is_only_user(node: Value, replacement: Value, uses: Uses) -> bool:
    """Whether every value that the replacement makes unnecessary is used only on the way to `node`."""
    needed, reads = {replacement}, Counter(node.inputs)
    while dropped := [x for x in reads if x not in needed and not x.is_constant]:
        x = max([*needed, *dropped], key=lambda each: each.height)  # so all its users have been visited
        count = reads.pop(x, 0)
        if x in needed:
            needed = needed - {x} | set(x.inputs)
        elif uses(x) > count:
            return False
        else:
            reads.update(x.inputs)
    return True
