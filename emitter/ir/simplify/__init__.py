"""The rules that are tried on each value as it is made."""

import contextlib
from collections.abc import Iterator

from jax2tflite.emitter.ir.rewrite import Rules
from jax2tflite.emitter.ir.simplify import arithmetic, folding, movement
from jax2tflite.emitter.ir.value import WORKSPACE, Workspace


@contextlib.contextmanager
def workspace(*, simplifying: bool = True) -> Iterator[None]:
    """Values are built inside one of these. Legalization turns `simplifying` off, since that would undo its work."""
    minimal = Rules(folding.empty, folding.fold_constant, movement.simplify_reshape)
    token = WORKSPACE.set(Workspace((Rules(folding, arithmetic, movement) if simplifying else minimal).first))
    try:
        yield
    finally:
        WORKSPACE.reset(token)
