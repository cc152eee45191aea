"""Work that no result needs is not done."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitter.passes.support import both, largest_result, linen, result_shapes
from tests.support import check, rand


@both
@pytest.mark.parametrize("shapes", [None, ("1, t, 8", None)])
def test_only_the_row_that_an_index_picks_is_computed(shapes, backend):
    x = rand(1, 6, 8)
    mlp = linen(nn.Sequential([nn.LayerNorm(), nn.Dense(32), nn.gelu, nn.Dense(8)]), x)
    more = [(x, np.int32(-2)), (x, np.int32(99))]
    model = check(lambda x, at: (x + mlp(x))[:, at], x, np.int32(3), more=more, shapes=shapes, backend=backend)
    assert [np.prod(shape) for shape in result_shapes(model, "GELU")] == [32]


def test_an_index_may_depend_on_what_it_picks_from():
    def function(x):
        y = jnp.sin(x)
        return jnp.exp(y)[y[:, 0].argmax()], jnp.cos(y)[y[:, 1].argmax()]

    assert result_shapes(check(function, rand(9, 4)), "EXP", "COS") == [(1, 4), (1, 4)]


@both
def test_a_mask_for_the_longest_sequence_is_never_built(backend):
    def function(x, first, second):
        mask = nn.make_causal_mask(jnp.ones((1, 2048)), dtype=bool)
        rows = [lax.dynamic_slice(mask, (0, 0, at, 0), (1, 1, 1, 16)) for at in (first, second)]
        return jnp.where(nn.combine_masks(*rows) > 0, x, 0)

    model = check(function, rand(16), np.int32(5), np.int32(9), backend=backend)
    assert largest_result(model) <= 2048
    assert "CAST" not in model.ops


@both
@pytest.mark.parametrize("size", [8, 9])
def test_a_stride_moves_up_into_the_block_before_it(size, backend):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.relu(x + nn.Conv(4, (1, 1))(nn.relu(nn.Conv(3, (3, 3))(x))))
            return nn.Conv(5, (1, 1), 2)(x), nn.Conv(6, (1, 1), 2)(x)

    x = rand(1, size, size, 4)
    model = check(linen(Net(), x), x, backend=backend)
    assert {shape[1:3] for shape in result_shapes(model, "CONV_2D")} == {((size + 1) // 2,) * 2}


@pytest.mark.parametrize("size", [8, 9])
def test_a_stride_that_cannot_move_stays_in_its_kernel(size):
    x = rand(1, size, size, 4)
    assert check(linen(nn.Conv(5, (1, 1), 2), x), x).ops == ["CONV_2D"]


@both
def test_a_pointwise_layer_runs_where_the_image_is_small(backend):
    first, second = rand(4, 5), rand(5, 6)

    def function(x):
        x = nn.avg_pool(x @ first + 1, (2, 2), (2, 2))
        return nn.relu(jax.image.resize(jnp.sin(x), (1, 12, 12, 5), "bilinear") @ second - 1)

    model = check(function, rand(1, 8, 8, 4), backend=backend)
    assert [np.prod(shape[:-1]) for shape in result_shapes(model, "FULLY_CONNECTED")] == [16, 16]


def test_weights_on_the_left_keep_the_axes_of_their_data():
    """Equinox writes w @ x for one token, and maps it over the rest."""
    w = rand(50, 8)
    model = check(lambda x: jax.vmap(jax.vmap(lambda token: w @ token))(x)[:, -1], rand(2, 6, 8))
    assert result_shapes(model, "FULLY_CONNECTED") == [(2, 1, 50)]


@both
def test_a_strided_slice_of_any_length_may_keep_nothing(backend):
    def function(x):
        return jnp.sin(x)[: x.shape[0] - 5 : 2, 1:]

    check(function, rand(9, 3), more=[(rand(5, 3),)], shapes=("n, 3",), constraints=["n >= 5"], backend=backend)


def test_a_stride_reads_a_corner_of_any_image():
    x = rand(1, 9, 9, 4)
    layer = linen(nn.Conv(5, (1, 1), 2), x)
    constraints = ["h >= 8", "w >= 8"]
    check(lambda x: layer(x[:, :7, :8]), x, more=[(rand(1, 8, 8, 4),)], shapes=("1, h, w, 4",), constraints=constraints)
