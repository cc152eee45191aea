import os
import subprocess

import pytest

from jax2tflite.emitter.ir import F32, Program, Rules, Value, b, dtypes, ops, rule, workspace
from jax2tflite.emitter.passes import FITTED, LEGALIZED, OPTIMIZED, SELECTED, Pass, run
from jax2tflite.emitter.passes.driver import DEBUG, BrokenGraph
from jax2tflite.schemas import Options
from tests.service.harness import COMMAND, ROOT

BREAKAGES = {
    "the output y was": (LEGALIZED, lambda x: b.reshape(x, (x.size,))),
    "is none of the program's inputs": (LEGALIZED, lambda x: ops.Input(x.shape, F32)),
    "outside the loop": (LEGALIZED, lambda x: ops.Variable(x.shape, F32)),
    "no carrier": (LEGALIZED, lambda x: b.cast(-b.cast(x, dtypes.F16), F32)),
    "activation before": (LEGALIZED, lambda x: ops.Activated(x, x, ops.Add, ops.Relu)),
    "has no kernel": (SELECTED, lambda x: b.cast(b.cast(x, dtypes.I32) << 2, F32)),
    "does not take int32": (SELECTED, lambda x: b.cast(abs(b.cast(x, dtypes.I32)), F32)),
    "lacks its sizes": (FITTED, lambda x: b.pad_axis(x, 0, 1, -1)),
    "does not take the shapes": (FITTED, lambda x: x * 2),
}


def broken_by(transform, stage):
    @rule
    def breaks(node: ops.Exp) -> Value:
        return transform(node.x)

    with workspace(), pytest.raises(BrokenGraph) as error:
        x = ops.Input((2, 2, 2, 2, 2), F32)
        passes = [Pass("innocent", stage, Rules()), Pass("guilty", stage, Rules(breaks)), Pass("late", stage, Rules())]
        run(passes, [Program({"x": x}, {"y": b.exp(x)})], Options())
    return str(error.value)


@pytest.mark.parametrize("fault", BREAKAGES)
def test_the_verifier_names_the_pass_and_the_violation(fault):
    stage, transform = BREAKAGES[fault]
    message = broken_by(transform, stage)
    assert "'guilty'" in message and fault in message


def test_an_op_that_cannot_be_made_names_the_pass():
    assert "'guilty' failed: reshape needs" in broken_by(lambda x: b.reshape(x, (3,)), LEGALIZED)


def test_a_pass_out_of_order_is_refused():
    passes = [Pass("early", LEGALIZED, Rules()), Pass("misplaced", OPTIMIZED, Rules())]
    with pytest.raises(BrokenGraph, match="'misplaced' needs optimized programs, not legalized"):
        run(passes, [], Options())


def test_the_command_dumps_each_pass(tmp_path):
    command = [COMMAND, "convert", ROOT / "examples/classifier.jaxexport", "-o", "model", "--backend", "direct"]
    subprocess.run([*command, "--parity", "off"], cwd=tmp_path, env={**os.environ, DEBUG: "passes"}, check=True)
    first, *_, last = sorted((tmp_path / "passes").iterdir())
    assert "split-complex" in first.name and "= matmul(" in first.read_text()
    assert "add-size-operands" in last.name and "= dense(" in last.read_text() and "= matmul(" not in last.read_text()
