"""`quantize=auto`: finds a precision for each layer, for as small a model as keeps within the user's budget."""

import bisect
import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from jax2tflite.emitter.frontend.entry import Entry
from jax2tflite.emitter.ir import Array
from jax2tflite.emitter.parity.scoring import Scorer
from jax2tflite.emitter.quantize.building import build
from jax2tflite.emitter.quantize.calibration import Inputs, Observer, Progress, Samples
from jax2tflite.emitter.quantize.graph import Place, weights_of
from jax2tflite.emitter.quantize.holding_out import in_fixed_order
from jax2tflite.emitter.quantize.plan import Override, Plan, Planner
from jax2tflite.emitter.quantize.rounding import Rounder
from jax2tflite.emitter.quantize.sensitivity import is_memory_bound, on_few_rows, work
from jax2tflite.emitter.tflite import shape_of, size_of
from jax2tflite.schemas import Candidate, ChannelLoss, Comparison, InvalidSamples, Precision

_PRECISION_PAIRS: list[tuple[Precision, Precision]] = [("int8", "int4"), ("float16", "int8"), ("float32", "float16")]
_GROUPS, _PROBES = 16, 4
"""Layers are tried in this many groups at most, and one of those that meet few rows, each on this many samples."""
_MOST_SAMPLES = 64
_SPARE_DB = 0.3
"""The runtimes' kernels differ by about so much."""
_BY_AUTO = "`auto` found that the budget needs it."

Unit = tuple[Place, ...]
"""The layers that share one buffer of weights."""
Choices = Mapping[Unit, Precision]
Run = tuple[str, Inputs]
Labels = Mapping[int, Mapping[str, Array]]
"""By the `id` of a sample's inputs, the labels of its outputs."""


class Search:
    """From int8 throughout, it goes down to int4 if the budget allows, and otherwise up to float16 or float32.

    Layers are ranked on a few held-out samples, and all held-out samples decide how far down that list to go. On the
    calibration samples, the layers that overfit them would look best.
    """

    def __init__(
        self,
        planner: Planner,
        rounder: Rounder,
        seen: Samples,
        unseen: Samples,
        entries: Sequence[Entry],
        labels: Labels,
        tell: Progress,
    ) -> None:
        self._planner, self._graph, self._rounder, self._tell = planner, planner.graph, rounder, tell
        self._seen, self._unseen = (
            [(name, inputs) for name, each in side.items() for inputs in each[:_MOST_SAMPLES]]
            for side in (seen, unseen)
        )
        self._probes = [(name, inputs) for name, each in unseen.items() for inputs in in_fixed_order(each)[:_PROBES]]
        self._lacking = [name for name, each in unseen.items() if not each]
        self._entries, self._labels = entries, labels
        self._tried: dict[frozenset[tuple[Unit, Precision]], Candidate] = {}

    def run(self, overrides: Mapping[Place, Override]) -> tuple[Plan, list[Candidate]]:
        self._overrides, sharing = overrides, defaultdict(list)
        usual = self._planner.plan(overrides)
        for place, op in self._graph.layers.items():
            if place not in overrides and usual[place].method.precision == "int8":
                sharing[weights_of(op).buffer].append(place)
        if not (units := list(map(tuple, sharing.values()))):
            return usual, []
        if self._lacking:
            raise InvalidSamples(
                f"quantize=auto scores on samples that it does not calibrate on, and {', '.join(self._lacking)} has "
                "only one. A sample is one call's inputs, whatever its batch size, and equal ones count once. "
                "Send 32 or so: a file for each, or one file whose arrays have an extra axis in front. For a symbolic "
                "batch, `x[:, None]` makes each row a sample."
            )
        observer = Observer(self._graph.model)
        self._wanted = {id(inputs): observer.run(name, inputs) for name, inputs in self._seen + self._unseen}
        del observer
        wanted = {
            x.name: [self._wanted[id(each)] for name, each in self._seen + self._unseen if name == x.name]
            for x in self._entries
        }
        self._scorers = {
            x.name: Scorer(x, self._planner.options, wanted[x.name]) for x in self._entries if wanted[x.name]
        }

        pair = next(
            (each for each in _PRECISION_PAIRS if self._meets(dict.fromkeys(units, each[0]))), _PRECISION_PAIRS[-1]
        )
        choices = self._narrowest(units, *pair)
        self._meets(choices)
        self._tried[frozenset(choices.items())].chosen = True
        return self._plan(choices), sorted(self._tried.values(), key=lambda each: each.size)

    def _narrowest(self, units: Sequence[Unit], wide: Precision, narrow: Precision) -> Choices:
        base = dict.fromkeys(units, wide)
        narrowed = self._plan(dict.fromkeys(units, narrow))
        able = [unit for unit in units if all(narrowed[place].method.precision == narrow for place in unit)]
        if narrow == "int4" and self._planner.options.optimize_for == "latency":
            able = [unit for unit in able if all(is_memory_bound(self._graph.layers[place]) for place in unit)]

        def first(count: int) -> Choices:
            return base | dict.fromkeys(able[:count], narrow)

        if not self._meets(base):
            return base
        count = len(able)
        if not self._meets(first(count)):
            able = self._ranked(able, base, narrow)
            count = bisect.bisect(range(1, count), False, key=lambda count: not self._meets(first(count)))
        # The parity check will hold each of the other samples to `min_snr` too.
        if not self._is_clear(first(count)):
            count = bisect.bisect(range(1, count), False, key=lambda count: not self._is_clear(first(count)))
        return first(count)

    def _ranked(self, units: Sequence[Unit], base: Choices, narrow: Precision) -> list[Unit]:
        """By the loss for each weight or, for latency, each multiply-add.

        Layers of one shape and about one depth are measured together.
        """
        shapes = {unit: shape_of(weights_of(self._graph.layers[unit[0]])) for unit in units}
        sizes = {unit: size_of(weights_of(self._graph.layers[unit[0]])) for unit in units}
        if self._planner.options.optimize_for == "latency":
            sizes = {unit: work(self._graph.layers[place] for place in unit) or 1 for unit in units}
        sensitive = on_few_rows(self._graph, [self._graph.layers[unit[0]] for unit in units])
        alike = sorted((unit for unit in units if unit[0] not in sensitive), key=shapes.__getitem__)
        groups = [[alike[i] for i in each] for each in np.array_split(range(len(alike)), _GROUPS)]
        groups = list(filter(None, [*groups, [unit for unit in units if unit[0] in sensitive]]))
        least, costs = self._probe(base), dict[Unit, float]()
        for number, group in enumerate(groups, 1):
            self._tell(f"layers, group {number} of {len(groups)}")
            added = max(self._probe({**base, **dict.fromkeys(group, narrow)}) - least, least / 100)
            shares = [self._rounder(unit[0], 4).noise + 1e-12 if narrow == "int4" else 1 for unit in group]
            costs |= {unit: added * share / sum(shares) / sizes[unit] for unit, share in zip(group, shares)}
        return sorted(units, key=costs.__getitem__)

    def _plan(self, choices: Choices) -> Plan:
        chosen = {place: Override(precision, _BY_AUTO) for unit, precision in choices.items() for place in unit}
        return self._planner.plan({**self._overrides, **chosen})

    def _compared(self, choices: Choices, runs: Sequence[Run]) -> tuple[int, list[list[Comparison]]]:
        """The model's size, and for each output how it did on each sample beside the float model."""
        observer = Observer(build(self._graph.model, self._plan(choices), self._rounder, self._planner.options, {}))
        outputs = defaultdict(list)
        for signature, inputs in runs:
            wanted: Mapping[str, Array] = self._wanted[id(inputs)]
            for name, got in observer.run(signature, inputs).items():
                labels = self._labels.get(id(inputs), {}).get(name)
                outputs[signature, name].append(self._scorers[signature].score(name, got, wanted[name], labels))
        for (signature, _), scores in outputs.items():
            self._scorers[signature].pool_channels_and_labels(scores)
        return observer.size, [[x.comparison for x in scores] for scores in outputs.values()]

    def _probe(self, choices: Choices) -> float:
        every = [each for output in self._compared(choices, self._probes)[1] for each in output]
        if self._planner.options.max_kl is not None and any(each.kl is not None for each in every):
            return sum(each.kl or 0 for each in every)
        return sum(1 - (each.top1 or 0) if each.snr is None else 10 ** (-each.snr / 10) for each in every)

    def _meets(self, choices: Choices) -> bool:
        if (key := frozenset(choices.items())) not in self._tried:
            self._tell(f"model {len(self._tried) + 1}")
            size, outputs = self._compared(choices, self._unseen)
            self._tried[key] = Candidate(
                size=size,
                snr=min((x.snr for output in outputs for x in output if x.snr is not None), default=None),
                kl=max(_means(outputs, "kl"), default=None),
                top1=min(_means(outputs, "top1"), default=None),
                meets=all(map(_is_within, outputs)),
            )
        return self._tried[key].meets

    def _is_clear(self, choices: Choices) -> bool:
        return all(map(functools.partial(_is_within, sure=False), self._compared(choices, self._seen)[1]))


def _means(outputs: Sequence[Sequence[Comparison]], name: str) -> list[float]:
    numbers = ([x for each in output if (x := getattr(each, name)) is not None] for output in outputs)
    return [statistics.fmean(each) for each in numbers if each]


def _is_within(output: Sequence[Comparison], sure: bool = True) -> bool:
    """To be `sure` of further samples, the mean divergence must keep two standard errors from its limit."""
    ratios: list[Comparison | ChannelLoss] = [*output, *(x.channels for x in output[:1] if x.channels)]
    if any(x.snr is not None and x.min_snr is not None and x.snr < x.min_snr + _SPARE_DB for x in ratios):
        return False
    if any(x.accuracy and x.accuracy.is_over_budget for x in output):
        return False
    if any(mean < max(x.min_top1 or 0 for x in output) for mean in _means([output], "top1")):
        return False
    divergences = [x.kl for x in output if x.kl is not None]
    if not divergences or (most := output[0].max_kl) is None:
        return True
    error = statistics.stdev(divergences) / math.sqrt(len(divergences)) if sure and divergences[1:] else 0
    return statistics.fmean(divergences) + 2 * error <= most
