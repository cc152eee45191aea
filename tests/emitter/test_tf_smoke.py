"""The fast tier's one conversion through TensorFlow."""

import flax.linen as nn

from tests.emitter.passes.support import linen
from tests.support import assert_matches, convert, export, rand


def test_a_network_with_a_loop_and_any_batch():
    x = rand(2, 12, 3)
    function = linen(nn.Sequential([nn.Conv(4, (3,)), nn.gelu, nn.RNN(nn.GRUCell(5)), nn.LayerNorm(), nn.softmax]), x)
    model = convert(export(function, x, shapes=("b, 12, 3",)), backend="tf", parity="enforce")
    assert_matches(model(x), function(x))
    assert {"CONV_2D", "GELU", "WHILE", "SOFTMAX"} <= set(model.ops)
