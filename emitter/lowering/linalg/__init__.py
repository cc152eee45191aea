"""Linear algebra. `lapack`, `gpu` and `xla` hold the calling conventions, and the other files the algorithms.

Each algorithm is a loop whose iterations work on whole matrices, under masks. So the op count does not depend on the
size, and any size may be symbolic.
"""
