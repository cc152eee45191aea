"""Mutation testing of the parity check: mutates the compiler, and counts the wrong models that the check fails."""
