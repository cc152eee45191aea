"""Reads a request's artifacts and checkpoint, and makes an entry for each signature."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from jax2tflite.emitter.frontend.artifact import read
from jax2tflite.emitter.frontend.checkpoints import read_checkpoint
from jax2tflite.emitter.frontend.entry import DEFAULT_SIGNATURE, Entry, load, load_gradient
from jax2tflite.emitter.frontend.weights import nothing_matches
from jax2tflite.emitter.ir import Array
from jax2tflite.schemas import InvalidOption, InvalidWeights, Limits, Options, listed

Paths = Path | Mapping[str, Path]


def load_entries(
    paths: Paths, options: Options, weights: Sequence[Path], limits: Limits, progress: Callable[[str], None]
) -> list[Entry]:
    progress("read")
    artifacts = {name: read(Path(path)) for name, path in by_signature(paths).items()}
    checkpoint, files = _merged(weights)
    variables = sorted({name for each in artifacts.values() for name in each.variables})
    if unknown := sorted(set(options.pinned) - set(variables)):
        raise InvalidOption(
            f"`dims` pins {', '.join(unknown)}, but the symbolic dimensions are: {', '.join(variables) or 'none'}."
        )

    progress("import")
    entries = [load(name, each, options.pinned, checkpoint, limits) for name, each in artifacts.items()]
    if weights and not any(entry.bound for entry in entries):
        raise nothing_matches(checkpoint, entries[0].artifact.arguments)
    gradients = [load_gradient(entry, limits) for entry in entries] if options.gradient else []
    if clashes := [each.name for each in gradients if each.name in artifacts]:
        raise InvalidOption(f"`gradient` would add a second signature named {clashes[0]}. Rename that artifact's file.")
    keys = {id(array): key for key, array in checkpoint.items()}
    return [
        dataclasses.replace(
            each, checkpoint=files, keys={i: keys[id(x)] for i, x in each.bound.items() if id(x) in keys}
        )
        for each in entries + gradients
    ]


def _merged(shards: Sequence[Path]) -> tuple[dict[str, Array], dict[str, Path]]:
    """For each key, its array and its file."""
    arrays, files = dict[str, Array](), dict[str, Path]()
    for path in shards:
        own = read_checkpoint(path)
        if repeated := [key for key in own if key in arrays]:
            raise InvalidWeights(f"Several files of weights hold {listed(repeated)}. Send those of one checkpoint.")
        arrays |= own
        files |= dict.fromkeys(own, path)
    if shards and not arrays:
        raise InvalidWeights("The weights hold no arrays. With an index, send each of its shards as `weights` too.")
    return arrays, files


def by_signature(paths: Paths) -> Mapping[str, Path]:
    return paths if isinstance(paths, Mapping) else {DEFAULT_SIGNATURE: paths}
