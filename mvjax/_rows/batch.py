"""Rows, with whatever comes one to a row."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Real

from mvjax._core import checks, status
from mvjax._core.checks import Labels, Rows, Weights
from mvjax._core.dtypes import working_dtype
from mvjax._core.status import Fault


class Batch(NamedTuple):
    """Rows to learn from. Absent labels mean one class, and absent weights are all 1."""

    X: Real[Array, "n d"]
    labels: Real[Array, " n"] | None = None
    weights: Real[Array, " n"] | None = None
    targets: Real[Array, "n t"] | None = None

    @classmethod
    def checked(cls, X: Rows, y: Labels | None = None, weights: Weights = None) -> "Batch":
        """A user's rows, labels and weights, once their shapes are seen to agree."""
        X = checks.rows(X)
        return cls(X, None if y is None else checks.per_row("y", y, X), checks.weights(weights, X))

    def fault(self, n_classes: int) -> Fault:
        """A fault if a weight is unusable, or a row with weight has a label outside the classes."""
        if self.labels is None:
            return status.of_weights(self.weights)
        return status.of_labels(self.labels, n_classes, self.weights)

    def label_indices(self, n_classes: int) -> Int[Array, " n"]:
        """The labels, clipped so that they are safe to index by. The model reports strays."""
        if self.labels is None:
            return jnp.zeros(len(self.X), jnp.int32)
        return jnp.clip(self.labels.astype(jnp.int32), 0, n_classes - 1)

    def weights_or_ones(self, dtype: DTypeLike) -> Float[Array, " n"]:
        """A weight for every row."""
        return jnp.ones(len(self.X), dtype) if self.weights is None else self.weights.astype(dtype)

    def zero_unweighted_extremes(self) -> "Batch":
        """Zero what multiplying by a zero weight would not remove: NaN, and what may overflow."""
        if self.weights is None:
            return self
        weighted = (self.weights != 0)[:, None]

        def zeroed(x: Array) -> Array:
            return jnp.where(weighted | is_safe_to_square(x), x, jnp.zeros_like(x))

        return self._replace(
            X=zeroed(self.X), targets=None if self.targets is None else zeroed(self.targets)
        )


def is_safe_to_square(x: Array) -> Bool[Array, "..."]:
    """Whether each entry is a number whose square, and long sums of such squares, stay finite."""
    dtype = working_dtype(x)
    return jnp.abs(x.astype(dtype)) < float(jnp.finfo(dtype).max) ** 0.4
