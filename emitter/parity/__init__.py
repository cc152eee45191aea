"""The parity check: does the model give what JAX gives, and if not, why not?

`cases` pairs inputs (`samples`, `generation`) with the results of the `reference`. A runtime (`runtimes`) runs the
model on them, and `comparison` judges each output. `session` joins the three, and asks `culprit` about a failure.
"""
