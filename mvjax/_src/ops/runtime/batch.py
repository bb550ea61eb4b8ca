"""Rows, with whatever comes one to a row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Real

from mvjax._src.core import checks, validators
from mvjax._src.core.checks import Labels, Rows, Weights
from mvjax._src.core.dtypes import working_dtype
from mvjax._src.core.faults import Checks


class Batch(NamedTuple):
    """Rows to learn from. Absent labels mean one class, and absent weights are all 1.

    Soft labels are n × k memberships: row i counts in class k with weights[i] · labels[i, k].
    """

    X: Real[Array, "n d"]
    labels: Real[Array, " n"] | Real[Array, "n k"] | None = None
    weights: Real[Array, " n"] | None = None
    targets: Real[Array, "n t"] | None = None

    @classmethod
    def checked(cls, X: Rows, y: Labels | None = None, weights: Weights = None) -> "Batch":
        """A user's rows, labels and weights, once their shapes are seen to agree."""
        X = checks.rows(X)
        return cls(X, None if y is None else checks.labels(y, X), checks.weights(weights, X))

    @property
    def is_soft(self) -> bool:
        """Whether the labels are memberships of every class."""
        return self.labels is not None and self.labels.ndim == 2

    def value_checks(self, n_classes: int) -> Checks:
        """Check the weights, and the label of each row that has weight."""
        if self.labels is None:
            return validators.of_weights(self.weights)
        if self.is_soft:
            in_classes = self.class_weights(n_classes, working_dtype(self.X))
            return [validators.of_weights(self.weights), validators.of_weights(in_classes)]
        return validators.of_labels(self.labels, n_classes, self.weights)

    def label_indices(self, n_classes: int) -> Int[Array, " n"]:
        """The labels, clipped so that they are safe to index by. The model reports strays."""
        if self.labels is None:
            return jnp.zeros(len(self.X), jnp.int32)
        assert not self.is_soft
        return jnp.clip(self.labels.astype(jnp.int32), 0, n_classes - 1)

    def class_weights(self, n_classes: int, dtype: DTypeLike) -> Float[Array, "n k"]:
        """The weight with which each row counts in each class."""
        if self.labels is None or not self.is_soft:
            members = jax.nn.one_hot(self.label_indices(n_classes), n_classes, dtype=dtype)
        else:
            checks.memberships(self.labels, n_classes)
            members = self.labels.astype(dtype)
        if self.weights is None:
            return members
        weights = self.weights.astype(dtype)[:, None]
        return weights * jnp.where((weights != 0) | jnp.isfinite(members), members, 0)

    def total_weight(self, n_classes: int, dtype: DTypeLike) -> Float[Array, ""]:
        """The weight of all rows, in all classes."""
        if self.is_soft:
            return self.class_weights(n_classes, dtype).sum()
        return self.weights_or_ones(dtype).sum()

    def has_weight(self) -> Bool[Array, " n"]:
        """Whether each row counts in some class."""
        weighted = jnp.ones(len(self.X), bool) if self.weights is None else self.weights != 0
        if self.labels is None or not self.is_soft:
            return weighted
        return weighted & (self.labels != 0).any(1)

    def weights_or_ones(self, dtype: DTypeLike) -> Float[Array, " n"]:
        """A weight for every row."""
        return jnp.ones(len(self.X), dtype) if self.weights is None else self.weights.astype(dtype)

    def zero_unweighted_extremes(self) -> "Batch":
        """Zero what multiplying by a zero weight would not remove: NaN, and what may overflow."""
        if self.weights is None and not self.is_soft:
            return self
        weighted = self.has_weight()[:, None]

        def zeroed(x: Array) -> Array:
            return jnp.where(weighted | is_safe_to_square(x), x, jnp.zeros_like(x))

        return self._replace(
            X=zeroed(self.X), targets=None if self.targets is None else zeroed(self.targets)
        )


def is_safe_to_square(x: Array) -> Bool[Array, "..."]:
    """Whether each entry is a number whose square, and long sums of such squares, stay finite."""
    dtype = working_dtype(x)
    return jnp.abs(x.astype(dtype)) < float(jnp.finfo(dtype).max) ** 0.4
