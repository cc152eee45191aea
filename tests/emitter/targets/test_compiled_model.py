import jax
import jax.numpy as jnp
import pytest

from tests.emitter.quantize.models import Subject
from tests.support import BACKENDS, check, rand


def outputs_with_no_op_of_their_own(x, state):
    y = x * 2
    looped = jax.lax.while_loop(lambda v: jnp.abs(v).sum() < 99, lambda v: v * 2 + 1, y)
    return y, state, y, jnp.arange(3), jnp.arange(3), x[1, 1], looped, jnp.ones((200, 200))


def outputs_that_sizes_decide(x):
    rows = x.shape[0]
    return x, jnp.arange(rows), jnp.int32(rows), jnp.tile(x, (1, rows)), jnp.tanh(jnp.pad(x, ((0, rows), (0, 0))))


def outputs_of_the_top(x):
    values, places = jax.lax.top_k(x, 1)
    return places, jnp.concatenate([values[1:], values])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "subject",
    [
        Subject(outputs_with_no_op_of_their_own, (rand(2, 3), rand(3))),
        Subject(outputs_that_sizes_decide, (rand(2, 3),), shapes=("b, 3",)),
        Subject(outputs_of_the_top, (rand(1, 3).argsort().astype("int32"),), shapes=("b, 3",)),
    ],
    ids=["fixed", "symbolic", "top"],
)
def test_every_output_reaches_its_buffer(subject, backend):
    _, report = subject.convert(backend=backend, parity="report")
    assert report.verdict == "pass", report.summary
    assert [check.status for check in report.checks if check.runtime == "compiled_model"] == ["pass"]


@pytest.mark.parametrize("dtype", ["int16", "uint32", "complex64"])
def test_types_that_the_python_binding_lacks_are_checked_too(dtype):
    subject = Subject(lambda x: jnp.tile(x * x, 2)[1:], (jnp.arange(3).astype(dtype),), shapes=("n",))
    _, report = subject.convert(parity="report")
    assert [check.status for check in report.checks if check.runtime == "compiled_model"] == ["pass"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("function", "dtype"), [(jnp.real, "complex128"), (jnp.fft.fft, "float64")])
def test_a_complex128_input_or_output_is_checked_on_the_interpreter_alone(function, dtype, backend):
    with jax.enable_x64(True):
        _, report = Subject(function, (rand(4).astype(dtype),)).convert(
            backend=backend, float64="narrow", parity="report"
        )
    assert (report.verdict, "compiled_model" in report.runtimes) == ("pass", False), report.summary
    assert "CompiledModel loads no model with a complex128 tensor" in report.notes[0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_view_shares_the_memory_of_an_output_while_the_arena_may_grow(backend):
    """Such a view reads freed memory, which mostly still holds the right numbers. So this looks at the graph."""

    def program(x):
        y = x % 7 + 1
        return y, jax.lax.while_loop(lambda v: v.sum() < 99, lambda v: v * 2, y.reshape(-1))

    model = check(program, rand(2, 3).argsort().astype("int32"), backend=backend)
    main = model.unpacked.subgraphs[0]
    viewed = {op.inputs[0] for op, name in zip(main.operators, model.ops) if name == "RESHAPE"}
    assert viewed and main.outputs[0] not in viewed
