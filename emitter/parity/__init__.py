"""The parity check: does the model give what JAX gives, and if not, why not?

`cases` pairs inputs (`samples`, `generation`, `probes`) with the results of the `reference`. A runtime
runs the model on them, `comparison` judges each output, and `steadiness` leaves out what JAX's own rounding decides.
`session` joins these, and asks `culprit` about a failure.
"""
