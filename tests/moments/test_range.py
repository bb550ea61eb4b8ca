"""Integers and weights at the edge of float32's range."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import IRIS, close

import mvjax as mv
from mvjax import Status, stream


def test_timestamps_that_float32_cannot_tell_apart():
    def rows(step, dtype=np.int32):
        return np.c_[np.arange(61), 1_700_000_001 + step * np.arange(61)].astype(dtype)

    with jax.enable_x64(False):
        for X in rows(1), rows(1, np.int64), jnp.asarray(rows(1)):
            for moments in mv.moments.compute(X), stream.reduce(mv.moments.compute, X):
                with pytest.raises(ValueError, match=r"timestamps.*column 1"):
                    mv.check(moments)
        assert mv.moments.compute(rows(0)).variance()[1] == 0
        close(mv.moments.compute(rows(86_400)).variance(), rows(86_400).var(0), 1e-4)


def test_extreme_weights():
    X, ones = IRIS.astype(np.float32), np.ones(150, np.float32)
    small, large, *fair = (
        mv.moments.compute(X, weights=ones * size) for size in (1e-36, 1e35, 1e-22, 1e28)
    )
    assert small.status == small.merge(small).status == Status.SMALL_WEIGHTS
    assert large.status == small.merge(large).status == Status.LARGE_WEIGHTS
    for moments in *fair, small.merge(fair[1]):
        close(moments.covariance(), np.cov(IRIS.T, ddof=0), 1e-5)
