"""Constant folding and algebraic simplification, applied to each value as it is created."""

import contextlib
from collections.abc import Iterator

from jax2tflite.emitter.ir.rewrite import Rules
from jax2tflite.emitter.ir.simplify import arithmetic, folding, movement
from jax2tflite.emitter.ir.value import WORKSPACE, Workspace


@contextlib.contextmanager
def workspace(*, simplifying: bool = True) -> Iterator[None]:
    """The context in which values are built. The last passes turn `simplifying` off, since it would undo them."""
    minimal = Rules(folding.empty, folding.fold_constant, movement.simplify_reshape)
    token = WORKSPACE.set(Workspace((Rules(folding, arithmetic, movement) if simplifying else minimal).first))
    try:
        yield
    finally:
        WORKSPACE.reset(token)
