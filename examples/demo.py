"""Fit and score scikit-learn's handwritten digits, then a million generated rows."""

import time

import jax
import numpy as np
from sklearn.datasets import load_digits

import mvjax as mv


def print_plans(model: mv.discriminant.Discriminant, X: jax.Array, y: jax.Array) -> None:
    """Say which code visits the rows in fitting and in scoring."""
    k, pooled = len(model.means), model.kind == "linear"
    fitting = mv.explain(mv.moments.by_class, X, y, k, pooled=pooled)
    for plan in fitting + mv.explain(mv.discriminant.predict, model, X):
        print(f"    {plan}")


def digits() -> None:
    X, y = load_digits(return_X_y=True)
    for kind in "linear", "quadratic":
        model = mv.discriminant.fit(X[::2], y[::2], 10, kind=kind, shrinkage=0.1)
        mv.check(model)
        accuracy = np.mean(mv.discriminant.predict(model, X[1::2]) == y[1::2])
        print(f"digits, {kind:9}  held-out accuracy {accuracy:.1%}")
        print_plans(model, X, y)


def generated(n: int = 1_000_000, d: int = 64, k: int = 16) -> None:
    keys = jax.random.split(jax.random.key(0), 4)
    y = jax.random.randint(keys[0], (n,), 0, k)
    means = 0.3 * jax.random.normal(keys[1], (k, d))
    scales = jax.random.uniform(keys[2], (k, d), minval=0.7, maxval=1.3)
    X = means[y] + scales[y] * jax.random.normal(keys[3], (n, d))
    print(f"{n:,} rows × {d} features, {k} classes; rates after compiling")
    for kind in "linear", "quadratic":
        for _ in "compile", "time":
            start = time.perf_counter()
            model = jax.block_until_ready(mv.discriminant.fit(X, y, k, kind=kind))
            fitted = time.perf_counter()
            labels = jax.block_until_ready(mv.discriminant.predict(model, X))
            scored = time.perf_counter()
        print(
            f"  {kind:9}  accuracy {np.mean(labels == y):.1%}, "
            f"fit {n / (fitted - start):,.0f} rows/s, predict {n / (scored - fitted):,.0f} rows/s"
        )
        print_plans(model, X, y)


if __name__ == "__main__":
    print(f"device: {jax.devices()[0].device_kind}, JAX {jax.__version__}")
    digits()
    generated()
