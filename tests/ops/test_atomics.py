"""What a GPU's programs add atomically, where many adds would wait for one another."""

import functools
import re

import jax
import numpy as np
import pytest
from support import close, for_gpu

import mvjax as mv
from mvjax._src.core.options import Choice, pinned
from mvjax._src.ops.runtime.config import GPU

N = 2**20
X, LABELS = jax.ShapeDtypeStruct((N, 16), np.float32), jax.ShapeDtypeStruct((N,), np.int32)


@pytest.mark.parametrize("k", [8, 4000])
def test_groups_are_summed_by_tiles_and_not_by_rows(k):
    program = for_gpu(functools.partial(mv.moments.by_group, n_groups=k), X, LABELS)
    scatters = re.findall(r'"stablehlo.scatter"(.*?)\}\) : \(\S+ tensor<(\d+)x1xi', program, re.S)
    colliding = [int(count) for body, count in scatters if "unique_indices = true" not in body]
    assert max(colliding) < N // 16


def test_sums_by_tiles_keep_far_groups_digits_and_a_nan_in_its_group():
    rng = np.random.default_rng(0)
    groups = rng.choice([0, 1, 3], 5000, p=[0.9, 0.09, 0.01])
    rows = (rng.standard_normal((5000, 3)) + 1e4 * groups[:, None]).astype(np.float32)
    rows[np.argmax(groups == 1), 0] = np.nan
    with pinned(Choice("group_moments", "xla", GPU)):
        found = mv.moments.by_group(rows, groups, 4)
    assert (found.status[1] != 0, found.weight[2]) == (True, 0)
    for group in 0, 3:
        own = rows[groups == group].astype(float)
        close(found.scatter[group], len(own) * np.cov(own.T, ddof=0), 1e-5)
