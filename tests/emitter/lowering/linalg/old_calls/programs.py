"""Programs that use every solver, and give only results that are unique.

Run under JAX 0.4.30, this file writes the artifacts beside it, which hold the calls that later releases dropped.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
from jax import export, lax

SHAPES = ((2, 9, 9), (2, 9, 11))


def factors(square, wide):
    return (
        lax.linalg.cholesky(square @ square.mT + jnp.eye(9)),
        lax.linalg.triangular_solve(square + 4 * jnp.eye(9), wide, left_side=True, transpose_a=True),
        lax.linalg.lu(wide),
        *lax.linalg.qr(wide.mT),
    )


def spectra(square, wide):
    results = [lax.linalg.svd(wide, compute_uv=False)]
    for lower in (True, False):
        vectors, values = lax.linalg.eigh(square, lower=lower, symmetrize_input=False)
        results += [abs(vectors), values]
    for a, full in ((wide, False), (wide.mT, True)):
        u, values, vh = lax.linalg.svd(a, full_matrices=full)
        results += [u[..., :9] @ vh, values]
    return results


def forms(square, wide):
    return lax.linalg.hessenberg(square), lax.linalg.tridiagonal(wide[..., :9], lower=False)


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
    # This release does not yet count these two as stable, and later ones call them alike.
    allowed = [export.DisabledSafetyCheck.custom_call(name) for name in ("lapack_sgehrd", "lapack_ssytrd")]
    (any_batch,) = export.symbolic_shape("b")
    for program, batch in ((factors, any_batch), (spectra, any_batch), (forms, 2)):
        specs = [jax.ShapeDtypeStruct((batch, *shape[1:]), "float32") for shape in SHAPES]
        exported = export.export(jax.jit(program), disabled_checks=allowed)(*specs)
        Path(__file__).with_name(f"{program.__name__}.jaxexport").write_bytes(exported.serialize())
