"""The parity check: does the model match JAX, and if not, why not?

`cases` pairs inputs (`samples`, `generation`, `probes`) with the outputs of the `reference`. A runtime runs the model
on them, `comparison` judges each output, and `conditioning` excuses the elements that are ill-conditioned in JAX.
`session` coordinates these, and asks `culprit` to diagnose a failure.
"""
