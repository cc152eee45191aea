"""Reads a request's artifacts and checkpoint, and makes an entry for each signature."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from jax2tflite.emitter.frontend.artifact import read
from jax2tflite.emitter.frontend.entry import DEFAULT_SIGNATURE, Entry, load, load_gradient
from jax2tflite.emitter.frontend.ports import with_roles
from jax2tflite.emitter.frontend.variables import with_variables
from jax2tflite.emitter.frontend.weights import nothing_matches, split_initial_state
from jax2tflite.files.checkpoints import read_shards
from jax2tflite.schemas import InvalidOption, InvalidWeights, Limits, Options, listed
from jax2tflite.schemas.problem import concerning

Paths = Path | Mapping[str, Path]


def load_entries(
    paths: Paths, options: Options, weights: Sequence[Path], limits: Limits, progress: Callable[[str], None]
) -> list[Entry]:
    progress("read")
    artifacts = {}
    for name, path in by_signature(paths).items():
        with concerning(Path(path)):
            artifacts[name] = read(Path(path))
    checkpoint, files = read_shards(weights)
    arrays, initial = split_initial_state(checkpoint) if options.state == "internal" else (checkpoint, {})
    variables = sorted({name for each in artifacts.values() for name in each.variables})
    if unknown := sorted(set(options.pinned) - set(variables)):
        raise InvalidOption(
            f"`dims` pins {', '.join(unknown)}, but the symbolic dimensions are: {', '.join(variables) or 'none'}."
        )

    progress("import")
    entries = [load(name, each, options.pinned, arrays, limits) for name, each in artifacts.items()]
    if arrays and not any(entry.bound for entry in entries):
        raise nothing_matches(arrays, entries[0].artifact.arguments)
    if not any(entry.inputs for entry in entries) and len(bound := bound_arguments(entries[0])) > 1:
        raise InvalidWeights(
            f"The weights name every argument ({listed(bound)}), so the model would have no inputs. Take the inputs' "
            "arrays out of the weights, and send them as `samples`."
        )
    gradients = [load_gradient(entry, limits) for entry in entries] if options.gradient else []
    if clashes := [each.name for each in gradients if each.name in artifacts]:
        raise InvalidOption(f"`gradient` would add a second signature named {clashes[0]}. Rename that artifact's file.")
    keys = {id(array): key for key, array in checkpoint.items()}
    entries = [
        dataclasses.replace(
            each, checkpoint=files, keys={i: keys[id(x)] for i, x in each.bound.items() if id(x) in keys}
        )
        for each in entries + gradients
    ]
    return with_roles(with_variables(entries, options, initial) if options.state == "internal" else entries, options)


def bound_arguments(entry: Entry) -> list[str]:
    """The distinct arguments that weights were bound to. An artifact has no name for an unused argument."""
    paths = (entry.artifact.arguments[i].path for i in sorted(entry.bound))
    return list(dict.fromkeys("_".join(x.root) or f"argument {x.argument[-1]}" for x in paths))


def by_signature(paths: Paths) -> Mapping[str, Path]:
    return paths if isinstance(paths, Mapping) else {DEFAULT_SIGNATURE: paths}
