"""Groups beside ``segment_sum`` by hand, windows beside pandas, and the best few classes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import mvjax as mv
from benchmarks.harness import difference, measure_in_turns, ms, small, speed_up, table

HEADER = ["job", "mvjax, ms", "peer", "speed-up", "results differ by"]


def groups() -> str:
    """``by_group``'s speed-up over two passes of ``segment_sum``, for each number of groups."""
    rng, lines = np.random.default_rng(0), []
    splits = [(k, skewed) for k in (10, 4_000, 100_000) for skewed in (False, True)]
    for n, d in (500_000, 4), (500_000, 16), (5_000_000, 16):
        X, cells = jnp.asarray(rng.standard_normal((n, d), np.float32)), []
        for k, skewed in splits:
            shares = np.arange(1.0, k + 1) ** -skewed
            labels = jnp.asarray(rng.choice(k, n, p=shares / shares.sum()), jnp.int32)
            runs = (functools.partial(f, X, labels, k) for f in (mv.moments.by_group, _by_hand))
            ours, theirs = measure_in_turns(list(runs), budget=0.6)
            _agreement(ours.result.scatter, theirs.result)
            cells.append(f"{speed_up(ours.warm, theirs.warm)} ({ms(ours.warm)})")
        lines.append([f"{n:,} × {d}", *cells])
    return table(["rows", *(f"{k:,}{', skewed' * skewed}" for k, skewed in splits)], lines)


@functools.partial(jax.jit, static_argnums=2)
def _by_hand(X: jax.Array, labels: jax.Array, k: int) -> jax.Array:
    total = functools.partial(jax.ops.segment_sum, segment_ids=labels, num_segments=k)
    u = X - (total(X) / total(jnp.ones_like(X[:, :1])))[labels]
    return total(u[:, :, None] * u[:, None])


def windows() -> str:
    """Rolling and exponentially weighted covariances of prices, at 10,000 rows and ten times it."""
    rng, lines = np.random.default_rng(0), []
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
            covariances = jax.jit(lambda X, stack=stack: stack(X).covariance(ddof=1))
            ours, theirs = measure_in_turns([functools.partial(covariances, X), peer.cov])
            expected = theirs.result.to_numpy().reshape(n, 32, 32)[-len(ours.result) :]
            agreement = _agreement(ours.result[1:], expected[1:])
            lines.append([f"{job}, {n:,} × 32", *_times(ours, "pandas", theirs), agreement])
    return table(HEADER, lines)


def rankings() -> str:
    """The best five of 1,000 classes, beside storing every posterior first."""
    rng = np.random.default_rng(0)
    X, means = (rng.standard_normal((n, 64), np.float32) for n in (100_000, 1000))
    model = mv.discriminant.from_parameters(means / 4, np.eye(64, dtype="f"), kind="linear")

    def of_all(model: Any, X: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.lax.top_k(mv.discriminant.predict_log_proba(model, X), 5)[::-1]

    ways: list[Callable[..., Any]] = [functools.partial(mv.discriminant.top_k, k=5), of_all]
    runs = [functools.partial(jax.jit(way), model, jnp.asarray(X)) for way in ways]
    ours, theirs = measure_in_turns(runs)
    times = _times(ours, "`lax.top_k` of all posteriors", theirs)
    agreement = _agreement(ours.result[1], theirs.result[1])
    return table(HEADER, [["best 5 of 1,000 classes, 100,000 × 64", *times, agreement]])


def _times(ours: Any, peer: str, theirs: Any) -> list[str]:
    return [ms(ours.warm), peer, speed_up(ours.warm, theirs.warm)]


def _agreement(ours: Any, theirs: Any) -> str:
    # Sums by hand drift by up to 1% in a group of a million rows.
    if not (error := difference(ours, theirs)) < 1e-2:
        raise RuntimeError(f"The results differ by {error}.")
    return small(error)
