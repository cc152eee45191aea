"""Target-independent optimizations: fusion, canonicalization, and the removal of unneeded work."""
