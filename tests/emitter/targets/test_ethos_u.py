"""Models for Arm's NPUs, compiled by Vela itself."""

import re

import flax.linen as nn
import jax.numpy as jnp
import pytest

from jax2tflite.emitter.targets.ethos_u import vela
from jax2tflite.schemas import InvalidOption, Options
from tests.emitter.quantize.layers import LAYERS, network, subject
from tests.support import Model, rand

INTEGER = {"target": "ethos_u", "quantize": "int8", "quantize_io": "integer"}
ON_TF = ("layer norm", "group norm", "mask by where", "log softmax", "stride of 4", "broadcast", "lstm")


@pytest.mark.parametrize(("name", "backend"), [*((x, "direct") for x in LAYERS), *((x, "tf") for x in ON_TF)])
def test_ordinary_layers_are_wholly_on_the_npu(name, backend):
    _, report = subject(name).convert(**INTEGER, backend=backend, parity="report")
    assert report.npu.cpu_ops == [] and report.npu.cycles > 0 and report.npu.sram_bytes > 0
    assert report.verdict == "pass" and min(x.snr for check in report.checks for x in check.outputs) > 25


@pytest.mark.parametrize("npu", ["ethos-u65-256", "ethos-u85-256"])
def test_the_larger_npus(npu):
    small, large = (subject("flax attention").convert(**INTEGER, npu=x)[1].npu for x in ("ethos-u55-32", npu))
    assert large.cpu_ops == [] and large.cycles < small.cycles and npu in large.vela_flags


def test_an_op_left_to_the_cpu_has_its_line_and_is_registered():
    source = network(lambda x: jnp.sin(nn.Dense(8)(x)), [(rand(4, 8),)])
    header, report = source.convert(**INTEGER, npu_compile=True, format="c_header")
    (sine,) = (x for x in report.npu.cpu_ops if x.op == "SIN")
    assert sine.source.file.endswith("test_ethos_u.py") and "Unsupported" in sine.reason
    assert any(note.startswith("Left to the CPU: SIN") for note in report.notes)
    assert report.micro.registrations == ["AddDequantize", "AddEthosU", "AddQuantize", "AddSin"]
    content = bytes(int(x, 16) for x in re.findall(r"0x(\w\w),", header.decode()))
    assert len(content) == report.npu.compiled_bytes and Model(content).counts["CUSTOM"] == 1


def test_the_compiled_file_is_checked_before_it_is_compiled():
    content, report = subject("gelu").convert(**INTEGER, npu_compile=True, parity="enforce")
    assert Model(content).ops == ["CUSTOM"] and report.verdict == "pass" and report.npu.is_compiled


def test_the_budgets_are_for_the_compiled_model():
    content, report = subject("silu").convert(**INTEGER, npu_compile=True, max_size="1 kB", max_memory="1 MB")
    found = {x.name: (x.measured, x.passed) for x in report.gate}
    assert found == {"max_size": (len(content), False), "max_memory": (report.npu.sram_bytes, True)}


def test_without_vela(monkeypatch):
    monkeypatch.setattr(vela, "is_installed", lambda: False)
    _, report = subject("silu").convert(**INTEGER)
    assert report.npu is None and any("jax2tflite[ethos-u]" in note for note in report.notes)
    with pytest.raises(InvalidOption, match="npu_compile"):
        subject("silu").convert(**INTEGER, npu_compile=True)


def test_a_float_model_is_refused():
    with pytest.raises(InvalidOption, match="Pass quantize=int8 or int16x8"):
        Options.parse({"target": "ethos_u"})
