"""Groups beside ``segment_sum`` by hand, windows beside pandas, and the best few classes."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import mvjax as mv
from benchmarks.races import Race, agreement
from mvjax.bench.contenders import jitted
from mvjax.bench.text import ms, speed_up, table
from mvjax.bench.timing import measure


def groups() -> str:
    """``by_group``'s speed-up over two passes of ``segment_sum``, for each number of groups."""
    rng, lines = np.random.default_rng(0), []
    splits = [(k, skewed) for k in (10, 4_000, 100_000) for skewed in (False, True)]
    for n, d in (500_000, 4), (500_000, 16), (5_000_000, 16):
        X, cells = jnp.asarray(rng.standard_normal((n, d), np.float32)), []
        for k, skewed in splits:
            shares = np.arange(1.0, k + 1) ** -skewed
            labels = jnp.asarray(rng.choice(k, n, p=shares / shares.sum()), jnp.int32)
            runs = [functools.partial(f, X, labels, k) for f in (mv.moments.by_group, _by_hand)]
            ours, theirs = measure(runs, 0.6)
            agreement(ours.result.scatter, theirs.result, 1e-2)  # long sums by hand drift by 1%
            cells.append(f"{speed_up(theirs.best / ours.best)} ({ms(ours.best)})")
        lines.append([f"{n:,} × {d}", *cells])
    return table(["rows", *(f"{k:,}{', skewed' * skewed}" for k, skewed in splits)], lines)


@functools.partial(jax.jit, static_argnums=2)
def _by_hand(X: jax.Array, labels: jax.Array, k: int) -> jax.Array:
    total = functools.partial(jax.ops.segment_sum, segment_ids=labels, num_segments=k)
    u = X - (total(X) / total(jnp.ones_like(X[:, :1])))[labels]
    return total(u[:, :, None] * u[:, None])


def windows() -> Iterator[Race]:
    """Rolling and exponentially weighted covariances of prices, at 10,000 rows and ten times it."""
    rng = np.random.default_rng(0)

    def compare(ours: jax.Array, theirs: pd.DataFrame) -> str:
        return agreement(ours[1:], theirs.to_numpy().reshape(-1, 32, 32)[1 - len(ours) :])

    for n in 10_000, 100_000:
        prices = 100 + np.cumsum(rng.standard_normal((n, 32), np.float32), 0)
        X, frame = jnp.asarray(prices), pd.DataFrame(prices)
        jobs = {
            f"window of {w:,}": (functools.partial(mv.moments.rolling, window=w), frame.rolling(w))
            for w in (25, 250, 2500)
        }
        fading = functools.partial(mv.moments.running, decay=0.97, weighting="reliability")
        jobs["decay of 0.97"] = fading, frame.ewm(alpha=0.03)
        for job, (stack, peer) in jobs.items():
            ours = jitted(lambda X, stack=stack: stack(X).covariance(ddof=1), X)
            yield Race(f"{job}, {n:,} × 32", ours, {"pandas": peer.cov}, compare)


def rankings() -> Iterator[Race]:
    """The best five of 1,000 classes, beside storing every posterior first."""
    rng = np.random.default_rng(0)
    X, means = (rng.standard_normal((n, 64), np.float32) for n in (100_000, 1000))
    model = mv.discriminant.from_parameters(means / 4, np.eye(64, dtype="f"), kind="linear")

    def of_all(model: Any, X: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.lax.top_k(mv.discriminant.predict_log_proba(model, X), 5)[::-1]

    args = model, jnp.asarray(X)
    yield Race(
        "best 5 of 1,000 classes, 100,000 × 64",
        jitted(functools.partial(mv.discriminant.top_k, k=5), *args),
        {"`lax.top_k` of all posteriors": jitted(of_all, *args)},
        lambda ours, theirs: agreement(ours[1], theirs[1]),
    )
