"""Legalization: passes that restrict a program to the types, ranks and values that the kernels support."""
