"""JAX's own primitive harnesses. A fixed sample, or with ALL_HARNESSES=1 every one on both back ends."""

import collections
import hashlib
import os
import re

import jax
import numpy as np
import pytest
from jax._src.internal_test_util import test_harnesses

from tests.support import as_array, assert_matches, convert, export

# These have several right answers, so other tests check them by their defining properties.
NOT_UNIQUE = re.compile(
    r"^(eig|eigh|svd|approx_top_k)_|sort_multiple_arrays.*(2_.*False_num_keys_1|3_.*False_num_keys_[12])$"
)


def sample():
    taken = collections.Counter()
    for harness in sorted(test_harnesses.all_harnesses, key=lambda each: hashlib.sha1(each.fullname.encode()).digest()):
        if NOT_UNIQUE.search(harness.fullname) or not harness.filter("cpu"):
            continue
        is_core = np.dtype(harness.dtype).name in ("float32", "int32", "bool")
        taken[harness.group_name, is_core] += 1
        first = taken[harness.group_name, is_core] == 1
        for backend, wanted in (("direct", first), ("tf", first and is_core)):
            if wanted or os.environ.get("ALL_HARNESSES"):
                yield pytest.param(harness, backend, id=f"{backend}-{harness.fullname}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("harness", "backend"), list(sample()))
def test_harness(harness, backend):
    tol = 0 if harness.group_name in ("nextafter", "reduce_precision") else None
    # tan is ill-conditioned near its poles, which the harness's values come close to.
    tol = 1e-3 if harness.group_name == "tan" and harness.dtype == np.float32 else tol
    args = jax.tree.map(jax.numpy.asarray, harness.dyn_args_maker(np.random.RandomState(0)))
    artifact, wanted = export(harness.dyn_fun, *args), jax.jit(harness.dyn_fun)(*args)
    is_finite = all(np.isfinite(as_array(x)).all() for x in jax.tree.leaves((args, wanted)))
    modes = ("strict", "fast") if is_finite else ("strict",)
    for numerics in modes if backend == "direct" or os.environ.get("ALL_HARNESSES") else modes[-1:]:
        assert_matches(convert(artifact, backend=backend, numerics=numerics)(*args), wanted, tol)
