"""Linear algebra. `elimination`, `householder` and `jacobi` hold the algorithms, and the rest the calling conventions.

Each algorithm is a loop whose trips work on whole matrices, under masks. So the op count does not depend on the size,
and any size may be symbolic.
"""
