"""One analysis gives each port its role, the `roles` option overrides it, and the check and the quantizer agree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax2tflite.emitter.frontend.loading import load_entries
from jax2tflite.emitter.ir import workspace
from jax2tflite.reports import html, text
from jax2tflite.schemas import InvalidOption, Limits, Options, Report
from tests.support import rand

X, WEIGHTS = rand(4, 48), rand(48, 48) / 10


def roles(artifacts, **options):
    """For each signature, the ports that are not data. An output's name follows an arrow."""
    with workspace():
        entries = load_entries(artifacts, Options.parse(options), [], Limits(), lambda _: None)
    return [
        {
            f"{'' if x in entry.inputs else '>'}{x.name}": role
            for x in entry.ports
            if (role := x.described().spelled_role)
        }
        for entry in entries
    ]


def state(given, returned):
    return {given: f"state ({returned})", f">{returned}": f"state ({given})"}


def step(x, state_in):
    return {"state_out": jnp.tanh(state_in @ WEIGHTS + x)}


@pytest.mark.parametrize(
    ("function", "want"),
    [
        (step, state("state_in", "state_out")),
        (lambda x, h: {"y": x * h, "new_h": x + h}, state("h", "new_h")),
        (lambda h, x: {"h": x + h, "y": x * h}, state("h", "h")),
        (lambda x, h: (x * h, x + h), state("h", "output_1")),
        (lambda x, phase: (x * phase, phase + 1), state("phase", "output_1")),
        (lambda x, h: x + h, {}),
        (lambda x, h: (x * x, h * h), {}),
        (lambda x, h: (x * x, x + 1, h.sum()), {}),
        (lambda x, h: {"h": x + 1, "y": h.sum()}, {}),
        (lambda x, w: {"w_gradient": x * w}, {}),
        (lambda x, w: {"logits": x @ w.T, "y": x.sum()}, {"w": "weight", ">logits": "logits"}),
        (lambda x, pad_mask: x * pad_mask, {"pad_mask": "mask"}),
    ],
)
def test_inferred_roles(cold_bench, function, want):
    assert roles(cold_bench.export(function, X, X).artifact) == [want]


def test_unnamed_state_beside_named_state(cold_bench):
    cold_bench.export(lambda x, h, c: {"a": x * h, "h": h + c, "memory": c * x}, X, X, X)
    assert roles(cold_bench.artifact) == [state("h", "h") | state("c", "memory")]


def test_buffers_are_paired_with_their_own_updates_in_any_order(cold_bench):
    def write(row, at, k, v):
        return [jax.lax.dynamic_update_slice(x, row + k[:1] * v[:1], (at, 0)) for x in (v, k)]

    cold_bench.export(write, X[:1], np.int32(0), X, X)
    assert roles(cold_bench.artifact) == [{"at": "position"} | state("v", "output_0") | state("k", "output_1")]


@pytest.mark.parametrize(
    ("given", "want"),
    [
        ("h=data,x=data", {}),
        ("x = state : b, h=mask, a=logits", state("x", "b") | {"h": "mask", ">a": "logits"}),
        ("x=state,h=weight", state("x", "b") | {"h": "weight"}),
    ],
)
def test_the_option_overrides_the_inference(cold_bench, given, want):
    assert roles(cold_bench.export(lambda x, h: {"a": x * h, "b": x + h}, X, X).artifact, roles=given) == [want]


def test_a_mistake_in_the_option_names_the_port_and_lists_the_real_ones(cold_bench):
    artifact = cold_bench.export(lambda x, n: {"y": x * n}, X, np.int32(1)).artifact
    for given, message in {
        "z=data": "names z, which is not an input or an output",
        "x=state:z": "names z, which is not an output",
        "y=mask": "names y, which is not an input",
        "x=position": "names x, which is not an input of integers",
        "x=logits": "names x, which is not an output of floats",
        "n=state:y": "pairs n with y, which has another shape or type",
        "n=state": "makes n state",
        "x=data,x=mask": "makes x both data and mask",
    }.items():
        with pytest.raises(InvalidOption, match=rf"{message}.* Inputs: x float32\[4, 48\], n int32\[\]. Outputs: y "):
            roles(artifact, roles=given)
    for given in ("x", "x=cache", "x=data:y", "x=data,"):
        with pytest.raises(InvalidOption, match="neither INPUT=state:OUTPUT nor NAME=ROLE"):
            Options.parse({"roles": given})


def test_the_check_the_quantizer_and_the_report_agree_on_state(bench):
    samples = [bench.npz(x=rand(4, 48, seed=seed), state_in=rand(4, 48, seed=seed + 9)) for seed in range(4)]
    for given in (None, "state_in=data"):
        options = {"quantize": "int8", "quantize_io": "integer", "roles": given}
        report = bench.export(step, X, X).convert(options=options, samples=samples)
        (_, state_in), (state_out,) = report.signatures[0].inputs, report.signatures[0].outputs
        is_streamed = any("stream" in check.sample for check in report.checks)
        is_shown = ["state (state_out)" in x for x in (text.evidence(report), html.report_html(report))]
        assert {is_streamed, state_in.scale == state_out.scale, state_in.role == "state", *is_shown} == {not given}


def test_an_input_that_is_zero_in_every_sample_is_state(bench):
    samples = [bench.npz(x=rand(4, 48, seed=seed), h=0 * X) for seed in range(4)]
    bench.export(lambda x, h: step(x, h)["state_out"], X, X)
    report = bench.convert(options={"quantize": "int8", "quantize_io": "integer"}, samples=samples)
    assert report.signatures[0].inputs[1].partners == ["output_0"] and "fed back output_0 into h" in report.notes[0]


def test_state_across_signatures_has_one_scale(bench):
    start = bench.export(lambda seed: {"state_out": seed @ WEIGHTS * 3}, X).artifact
    artifacts = {"start": start, "step": bench.export(step, X, X).artifact}
    samples = [bench.npz(seed=X), bench.npz(x=X, state_in=X / 2)]
    report = bench.convert(artifacts, options={"quantize": "int8", "quantize_io": "integer"}, samples=samples)
    first, state_in, last = report.signatures[0].outputs[0], *report.signatures[1].tensors[1:]
    assert (first.partners, state_in.partners) == (["step/state_in"], ["state_out", "start/state_out"])
    assert first.scale == state_in.scale == last.scale
    assert roles(artifacts, roles="step/x=state:start/state_out,state_in=data")[0] == {">state_out": "state (step/x)"}


def test_the_kl_divergence_is_of_the_output_that_is_called_logits(bench):
    bench.export(lambda x: {"scores": x @ WEIGHTS, "embedding": x * 2}, X)
    report = bench.convert(options={"quantize": "float16", "roles": "scores=logits"})
    assert [x.name for x in report.checks[0].outputs if x.kl is not None] == ["scores"]


def test_a_report_without_roles_opens():
    tensor = {"name": "x", "shape": [], "example_shape": [], "dtype": "bool", "jax_dtype": "bool"}
    signatures = [{"name": "f", "inputs": [tensor], "outputs": []}]
    report = Report(verdict="off", summary="", backend=None, signatures=signatures)
    assert "x  bool[]\n" in text.evidence(report) and "None" not in html.report_html(report)
