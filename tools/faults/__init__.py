"""Measures the parity check: plants one fault at a time in the compiler, and counts the wrong models that it fails."""
