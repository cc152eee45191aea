"""How users name layers, in `quantize_skip` and `quantize_recipe`, and the name that the report gives each."""

import fnmatch
import re
from collections.abc import Mapping

from jax2tflite.emitter.quantize.graph import Graph, Place
from jax2tflite.emitter.quantize.plan import Override
from jax2tflite.emitter.tflite import Operator
from jax2tflite.schemas import InvalidOption, Options, listed


def overrides_of(graph: Graph, options: Options) -> dict[Place, Override]:
    """Of a recipe's entries the last that fits holds, and `quantize_skip` comes after all."""
    entries = [("quantize_recipe", graph.layers, *each) for each in options.recipe.items()]
    entries += [("quantize_skip", graph.ops, pattern, "float32") for pattern in options.skipped_layers]
    names, overrides = _names(graph.ops), dict[Place, Override]()
    for option, among, pattern, precision in entries:
        if not (found := [place for place in _matches(pattern, names, graph) if place in among]):
            raise InvalidOption(
                f"`{option}` names {pattern!r}, which is no part of any {'op' if among is graph.ops else 'layer'}'s "
                f"JAX name. The layers are: {listed(list(labels_of(graph).values())) or 'none'}. "
                "`jax.named_scope` gives a name to a part of a function."
            )
        overrides |= dict.fromkeys(found, Override(precision, f"`{option}` names it."))
    return overrides


def labels_of(graph: Graph) -> dict[Place, str]:
    """For each layer, a pattern that fits no other."""
    names, labels = _names(graph.layers), {}
    for place, name in names.items():
        pattern = re.sub(r"[^\w/.()<>-]", "?", name.strip("/")) or "*"
        found = _matches(pattern, names, graph)
        labels[place] = f"{pattern}#{found.index(place) + 1}" if found[1:] else pattern
    return labels


def _names(ops: Mapping[Place, Operator]) -> dict[Place, str]:
    return {place: f"/{op.source.name or ''}/" for place, op in ops.items()}


def _matches(pattern: str, names: Mapping[Place, str], graph: Graph) -> list[Place]:
    """A pattern stands for whole parts of a name stack, so `Dense_1` does not take `Dense_10` with it.

    With `#2` at its end, it stands for the second of the layers that it fits.
    """
    numbered = re.fullmatch(r"(.*)#([1-9][0-9]{0,8})", pattern)
    fits = re.compile(fnmatch.translate(f"*/{(numbered[1] if numbered else pattern).strip('/')}/*")).match
    found = [place for place, name in names.items() if fits(name)]
    return [place for place in found if place in graph.layers][int(numbered[2]) - 1 :][:1] if numbered else found
