"""Derives from the user's step function the signatures that LiteRT-LM calls."""

import dataclasses
from collections.abc import Iterator, Mapping

from jax2tflite.emitter import compiler
from jax2tflite.emitter.formats.litertlm import gpu, storage
from jax2tflite.emitter.formats.litertlm.contract import Step, Steps
from jax2tflite.emitter.frontend.artifact import Leaf
from jax2tflite.emitter.frontend.artifact.names import LeafPath
from jax2tflite.emitter.frontend.entry import Entry, Port
from jax2tflite.emitter.ir import BOOL, F32, I32, Dim, Program, Value, b, dims, dtypes
from jax2tflite.emitter.ir.ops import Input
from jax2tflite.emitter.passes.tune.rows_in_use import attend_to_rows_in_use
from jax2tflite.schemas import Limits, Options
from jax2tflite.schemas.inspection import Role

DECODE, PREFILL, CALIBRATION = "decode", "prefill", "calibration"
_ROLES: Mapping[str, Role] = {"tokens": "data", "input_pos": "position", "mask": "mask", "logits": "logits"}
"""Of the ports that LiteRT-LM prescribes. The others are the cache."""
_PREFILL_LENGTHS = (128, 16, 1)
"""For a fixed cache. The runtime pads the last call, and near the cache's end only a short one fits."""


def served(steps: Steps, options: Options, limits: Limits) -> list[Entry]:
    """`decode`, and then each prefill. Their programs are legalized."""
    decode = compiler.legalize(_adapted(steps.decode, steps.context, options, with_logits=True), options)
    layouts = storage.layouts_for(decode, _cache_names(steps.decode), steps.context)

    def signature(name: str, step: Step, program: Program) -> Entry:
        program = storage.stored(program, layouts)
        return _entry(name, step, gpu.with_copied_cache(program) if options.is_for_a_gpu else program)

    entries = [signature(DECODE, steps.decode, decode)]
    for name, step in _prefills(steps, limits).items():
        context = steps.context if step.free_context is None else step.free_context
        program = compiler.legalize(_adapted(step, context, options, with_logits=False), options)
        entries.append(signature(name, step, program))
    return entries


def calibrating(steps: Steps, length: int, options: Options, limits: Limits) -> Entry:
    """From some tokens, on an empty cache, to their logits. It shares the weights, and shows each layer many rows."""
    step = max(steps.prefills, key=lambda x: (bool(x.logits), dims.estimate(x.length)))
    step = step.pinned({step.length: length, step.free_context: length}, limits)
    program = _adapted(step, length if dims.is_symbolic(steps.context) else steps.context, options, bool(step.logits))
    inputs = {name: program.inputs[name] for name in ("tokens", "input_pos")}
    given = {x: b.full(x.shape, 0, x.dtype) for name, x in program.inputs.items() if name not in inputs}
    program = dataclasses.replace(program, outputs=dict([list(program.outputs.items())[-1]]))
    program = storage.with_inputs(program, given, inputs)
    return _entry(CALIBRATION, step, compiler.legalize(program, options))


def on_rows_in_use(program: Program) -> Program:
    """The calibration signature has no mask, and no row to spare."""
    mask = program.inputs.get("mask")
    return attend_to_rows_in_use(program, program.inputs["input_pos"], mask.shape[-1]) if mask else program


def _prefills(steps: Steps, limits: Limits) -> dict[str, Step]:
    if dims.is_symbolic(steps.context):
        return {PREFILL: steps.prefills[0]}
    by_length = {1: steps.decode}
    for step in steps.prefills:
        lengths = _PREFILL_LENGTHS[:-1] if dims.is_symbolic(step.length) else [step.length]
        by_length |= {n: step.pinned({step.length: n}, limits) for n in lengths if n <= steps.context}
    return {f"{PREFILL}_{length}": step for length, step in sorted(by_length.items(), reverse=True)}


def _cache_names(step: Step) -> list[str]:
    return [f"cache_{i}" for i in range(len(step.caches))]


def _adapted(step: Step, context: Dim, options: Options, with_logits: bool) -> Program:
    """With the runtime's inputs. It pads the positions with zeros, so they are counted on from the first."""
    program, length = step.entry.program, step.length
    inputs: dict[str, Value] = {"tokens": Input((1, length), I32), "input_pos": Input((length,), I32)}
    # The mask only tells the runtime the cache's length. The GPU's sampler fails on an input that no op reads.
    if not options.is_for_a_gpu:
        inputs["mask"] = Input((1, 1, length, context), BOOL)
    first = b.slice_axis(inputs["input_pos"], 0, 0, 1)
    positions = first + b.iota(length)
    given = [(step.tokens, inputs["tokens"])]
    given += [(port, positions) for port in step.positions]
    given += [(port, b.broadcast_to(b.reshape(first, ()), port.shape)) for port in step.starts]
    if mask := step.mask:
        if dims.product(mask.shape) != length * context:
            step.refuse(f"takes {mask.name} with no row for each token", "Compute the mask from the positions.")
        given += [(mask, b.iota(context, 1, 2) <= b.expand_dims(positions, 1))]
    outputs = {}
    for name, cache in zip(_cache_names(step), step.caches):
        inputs[name], outputs[name] = program.inputs[cache.given.name], program.outputs[cache.returned.name]
    if with_logits and step.logits:
        logits = b.cast(program.outputs[step.logits.name], F32)
        outputs["logits"] = b.reshape(logits, (1, dims.product(logits.shape[:-1]), logits.shape[-1]))
    values = {program.inputs[port.name]: b.cast(b.reshape(x, port.shape), port.dtype) for port, x in given}
    program = storage.with_inputs(dataclasses.replace(program, outputs=outputs), values, inputs)
    types = dict(zip(_cache_names(step), (cache.given.leaf.dtype for cache in step.caches)))
    return storage.in_float32(program, {name: x for name, x in types.items() if dtypes.is_narrow_float(x)})


def _entry(name: str, step: Step, program: Program) -> Entry:
    return with_ports_of(dataclasses.replace(step.entry, name=name, program=program), program)


def with_ports_of(entry: Entry, program: Program) -> Entry:
    return dataclasses.replace(entry, inputs=list(_ports(program.inputs)), outputs=list(_ports(program.outputs)))


def _ports(values: Mapping[str, Value]) -> Iterator[Port]:
    for i, (name, x) in enumerate(values.items()):
        leaf = Leaf(name, tuple(map(str, x.shape)), x.dtype, x.dtype.name, LeafPath((), (), ()))
        yield Port(i, leaf, x.shape, _ROLES.get(name, "state"), () if name in _ROLES else (name,))
