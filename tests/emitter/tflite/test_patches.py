import jax.numpy as jnp
import pytest

from jax2tflite.emitter.tflite import patches
from tests.support import convert, export, rand


def reverse_the_ops(model):
    model.subgraphs[0].operators.reverse()


def repeat_an_op(model):
    model.subgraphs[0].operators.append(model.subgraphs[0].operators[0])


def drop_the_last_op(model):
    model.subgraphs[0].operators.pop()


@pytest.mark.parametrize(
    ("patch", "fault"),
    [(reverse_the_ops, "has no value yet"), (repeat_an_op, "a second time"), (drop_the_last_op, "nothing writes")],
)
def test_a_patch_that_breaks_the_model_is_named(patch, fault, monkeypatch):
    monkeypatch.setitem(patches.PATCHES, patch, "emitted")
    with pytest.raises(AssertionError, match=f"{patch.__name__}.*{fault}"):
        convert(export(lambda x: jnp.exp(jnp.floor(x)), rand(3)), backend="direct")
