import jax.numpy as jnp

from tests.emitter.quantize.models import Subject
from tests.support import rand

TABLE = rand(96, 64)


def test_int8_weights_on_a_few_rows_run_on_both_interpreters(arm):
    def function(ids, x):
        return jnp.take(TABLE, ids, axis=0, mode="clip") @ TABLE.T, jnp.maximum(x @ rand(64, 32) + rand(32), 0)

    subject = Subject(function, (jnp.arange(4), rand(1, 12, 64)), shapes=("4", "b, t, 64"))
    model, report = subject.model(quantize="int8_weights", parity="report")
    assert report.verdict == "pass", report.summary
    assert {x.runtime for x in report.checks if x.status == "pass"} >= {"arm_xnnpack", "arm_tflite_runtime"}
    assert sum(x.data is not None and x.data.size >= TABLE.size for x in model.unpacked.buffers) == 1
