"""Scores the outputs of a quantized model over many samples. The check and the quantizer's searches share this."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.parity.channels import Channels
from jax2tflite.emitter.parity.fidelity import Fidelity, Typical, shortfall
from jax2tflite.emitter.parity.units import units_of
from jax2tflite.schemas import Accuracy, Comparison, Options

Arrays = Mapping[str, Array]


@dataclasses.dataclass(frozen=True)
class Score:
    """One output on one sample."""

    comparison: Comparison
    energies: Array | None = None
    """From `Channels.energies`."""
    hits: tuple[int, int, int] = (0, 0, 0)
    """How many labels the model gets right, how many JAX does, and how many there are."""


class Scorer:
    def __init__(self, entry: Entry, options: Options, *results: Sequence[Arrays]) -> None:
        """Learns each output's typical size and its channels from JAX's results: of the samples, and of each stream."""
        typical, self._channels = {}, {}
        for port in (x for x in entry.outputs if x.dtype.kind in "fc"):
            wants = [[each[port.name] for each in side if port.name in each] for side in results]
            typical[port.name] = max(map(Typical.of, wants))
            if port.dtype.kind == "f":
                self._channels[port.name] = Channels(port, units_of(entry, port), [x for side in wants for x in side])
        self.judge = dataclasses.replace(Fidelity.of(options, entry.outputs), typical=typical)
        self._max_drop = options.max_accuracy_drop

    def score(
        self, name: str, got: Array, want: Array, labels: Array | None = None, comparison: Comparison | None = None
    ) -> Score:
        """Without a `comparison` by the `judge`, it makes a quick one."""
        comparison = comparison or self.judge.measured(name, got, want)
        if comparison.mismatch or not want.size:
            return Score(comparison)
        energies = self._channels[name].energies(got, want) if name in self._channels else None
        if labels is None:
            return Score(comparison, energies)
        model, jax = (int(((x.argmax(-1) if x.dtype.kind == "f" else x) == labels).sum()) for x in (got, want))
        return Score(comparison, energies, (model, jax, int((labels >= 0).sum())))

    def pool(self, scores: Sequence[Score], unseen: Collection[int] = (), scale: float | None = None) -> None:
        """Gives each comparison of one output the measures that are taken over all samples, and its verdict.

        Top choices and divergence are averaged over all scores and over the `unseen` ones, and the worse mean counts.
        """
        outputs = {i: x.comparison for i, x in enumerate(scores) if not x.comparison.mismatch}
        for measure, worse in (("top1", min), ("kl", max)):
            every = {i: getattr(x, measure) for i, x in outputs.items() if getattr(x, measure) is not None}
            apart = [every[i] for i in unseen if i in every] or list(every.values())
            mean = every and float(f"{worse(fmean(every.values()), fmean(apart)):.6g}")
            for i in every:
                setattr(outputs[i], measure, mean)
        self.pool_channels_and_labels(scores, scale)
        for output in outputs.values():
            output.passed = not shortfall(output)

    def pool_channels_and_labels(self, scores: Sequence[Score], scale: float | None = None) -> None:
        """An integer output has a `scale`."""
        channels = accuracy = None
        if energies := [x.energies for x in scores if x.energies is not None]:
            channels = self._channels[scores[0].comparison.name].worst(energies, self.judge.min_snr, scale)
        model, jax, count = np.sum([x.hits for x in scores], 0).tolist()
        if count:
            accuracy = Accuracy(model=model / count, jax=jax / count, labels=count, max_drop=self._max_drop)
        for each in scores:
            each.comparison.channels, each.comparison.accuracy = channels, accuracy
