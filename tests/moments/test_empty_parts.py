"""Derivatives in zero weights, where a whole chunk, class or group has no weight."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import IRIS, SPECIES, close

from mvjax import moments

ROW = np.arange(150)
PADDED = np.where((ROW >= 30) & (ROW < 100), 0.0, 1 + ROW % 3)


def merged(w, cuts=(30, 60, 100), order=(1, 2, 0, 3)):
    parts = [moments.compute(IRIS[i], weights=w[i]) for i in np.split(ROW, cuts)]
    return functools.reduce(moments.merge, [moments.scale(parts[i], 2.0) for i in order])


def member(stack, i):
    return jax.tree.map(lambda a: a[i], stack)


def merged_groups(w):
    stack = moments.by_group(IRIS, SPECIES, 3, weights=w)
    return functools.reduce(moments.merge, [member(stack, i) for i in range(3)])


# Each route to the moments of all rows, and the factor that it puts on each row's weight.
ROUTES = {
    "merge": (merged, 2.0),
    "total": (lambda w: moments.total(moments.by_class(IRIS, SPECIES, 3, weights=w)), 1.0),
    "subtract": (
        lambda w: moments.subtract(merged(w), moments.compute(IRIS[30:60], weights=w[30:60])),
        2.0 - (ROW // 30 == 1),
    ),
    "groups": (merged_groups, 1.0),
    "rolling": (lambda w: member(moments.rolling(IRIS, 149, weights=w), 1), ROW > 0),
    "running": (
        lambda w: member(moments.running(IRIS, decay=0.99, weights=w), -1),
        0.99 ** (149 - ROW),
    ),
}


@pytest.mark.parametrize(("route", "factors"), ROUTES.values(), ids=ROUTES)
def test_first_and_second_derivatives_are_those_of_plain_sums(route, factors):
    def ours(w):
        found = route(w)
        return jnp.sin(found.mean).sum() + jnp.sin(found.covariance(ddof=1)).sum()

    def plain(w):
        w = w * np.asarray(factors, float)
        mean = w @ IRIS / w.sum()
        u = IRIS - mean[None]
        return jnp.sin(mean).sum() + jnp.sin((w[:, None] * u).T @ u / (w.sum() - 1)).sum()

    step = np.random.default_rng(0).standard_normal(150)
    found, expected = (
        jax.jit(lambda w, f=f: jax.jvp(jax.grad(f), (w,), (step,)))(PADDED) for f in (ours, plain)
    )
    close(found[0], expected[0])
    close(found[1], expected[1])
