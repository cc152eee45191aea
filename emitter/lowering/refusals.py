"""Why an op without a rule does not convert, and what to do about it."""

import re

REASONS = {
    r"callback|call_tf_function|^(infeed|outfeed|send|recv)$": (
        "A host callback runs Python, which a model cannot hold. Remove it (`jax.debug.print` is one too), "
        "or write what it computes in JAX."
    ),
    r"tpu_custom_call|mosaic|triton|pallas": (
        "A Pallas kernel is code for one accelerator. Export with `interpret=True`, or with the kernel in `jax.numpy`."
    ),
    r"^(ragged_)?all_|^collective_|^reduce_scatter|^(partition|replica)_id|SPMD|(Global|Local)To": (
        "A model runs on one device, and this form of per-device code has no counterpart there. Export the "
        "`shard_map` or `pmap` with a current JAX, with no ragged exchange or unreduced result, or on one device."
    ),
    r"geev|gees": (
        "This call for the eigenvalues of a general matrix is cuSOLVER's, or an old JAX's. "
        "Export it for the CPU, with a current JAX."
    ),
    r"^rng$": "Its numbers are unspecified, so no model can match them. Use `jax.random` with a key.",
}


def why_not(op: str) -> str:
    known = (reason for pattern, reason in REASONS.items() if re.search(pattern, op))
    return next(known, "It is neither standard StableHLO nor a known custom call. Write it with `jax.numpy`.")
