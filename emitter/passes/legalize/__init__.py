"""Passes that bring a program within what the kernels can do."""
