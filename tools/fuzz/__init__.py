"""A seeded fuzzer of whole JAX programs. It judges a model without the parity check's reference and tolerances."""
