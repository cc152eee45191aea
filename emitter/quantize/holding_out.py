"""Splits the samples into a calibration set and a held-out set, on which the model is scored."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.quantize.calibration import Inputs, Observer, Samples
from jax2tflite.emitter.tflite import ModelFile

_FEWEST = 8
_WIDEST = 4096


def in_fixed_order(samples: Iterable[Inputs]) -> list[Inputs]:
    """Sorted by content and deduplicated, so that neither their order nor their files change the model."""
    return [inputs for _, inputs in sorted({_digest(each): each for each in samples}.items())]


def split(samples: Samples, searched: ModelFile | None) -> tuple[Samples, Samples]:
    """A quarter is held out, if there are enough. For a model that is to be `searched`, it is whole groups."""
    seen, unseen = {}, {}
    observer = Observer(searched) if searched else None
    for name, each in samples.items():
        distinct = in_fixed_order(each)
        if observer and distinct[1:]:
            chosen = _whole_groups([_summary(observer.run(name, inputs)) for inputs in distinct])
        else:
            chosen = list(range(len(distinct) // 4 if len(distinct) >= _FEWEST else 0))
        apart = {_digest(distinct[i]) for i in chosen}
        seen[name] = [inputs for inputs in each if _digest(inputs) not in apart]
        unseen[name] = [inputs for inputs in each if _digest(inputs) in apart]
    return seen, unseen


def _digest(inputs: Inputs) -> bytes:
    return hashlib.sha256(b"".join(repr(x.shape).encode() + x.tobytes() for x in inputs.values())).digest()


def _summary(results: Mapping[str, Array]) -> list[Array]:
    """The mean row of each output."""
    rows = (np.nan_to_num(np.atleast_1d(x).real.astype(np.float32)) for x in results.values())
    return [x.reshape(-1, x.shape[-1])[:, :_WIDEST].mean(0, np.float64) if x.size else np.zeros(0) for x in rows]


def _whole_groups(summaries: Sequence[Sequence[Array]]) -> list[int]:
    """The samples of the groups whose results stand most apart, until they make up a quarter of all.

    Weights calibrated on one crop of a photograph, or one frame of a video, do far better on its near-duplicates
    than on new data, so those must stay in the same set.
    """
    from scipy.cluster import hierarchy  # slow to load, and few conversions need it

    parts = [np.stack([row[: min(map(len, rows))] for row in rows]) for rows in zip(*summaries)]
    parts = [x - x.mean(0) for x in parts]
    points = np.hstack([np.zeros((len(summaries), 1)), *(x / (np.linalg.norm(x) or 1) for x in parts)])
    quarter = max(1, len(points) // 4)
    chosen, pending = list[int](), [hierarchy.to_tree(hierarchy.linkage(points, "ward"))]
    while len(chosen) < quarter:
        if (node := pending.pop(0)).count <= quarter:
            chosen += node.pre_order()
        else:
            pending += [node.left, node.right]
    return chosen
