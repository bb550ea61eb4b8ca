"""Naive Bayes for binary and categorical features.

>>> model = mv.discrete.fit_bernoulli([[1, 0], [0, 1]], [0, 1], 2, alpha=0.0)
>>> mv.discrete.predict_proba(model, [[1, 0], [0, 1]]).tolist()
[[1.0, 0.0], [0.0, 1.0]]
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Real

from mvjax import _checks, _posterior, _status
from mvjax._checks import Labels, PerClass, Points, Rows, Weights
from mvjax._compiled import compiled
from mvjax._kernels import tables
from mvjax._kernels.blocks import map_points
from mvjax._kernels.products import add_pairs, divide, log, working_dtype
from mvjax._record import Record, static
from mvjax._status import Status

__all__ = [
    "Counts",
    "Discrete",
    "count",
    "fit_bernoulli",
    "fit_categorical",
    "from_counts",
    "merge",
    "predict",
    "predict_log_proba",
    "predict_proba",
    "scores",
]


class Counts(Record):
    """What moments are to a normal model: a summary of rows that merges exactly.

    Attributes:
        weight: Each class's weight.
        table: Each class's weight in every category of every feature, feature after feature.
        n_categories: How many columns of ``table`` each feature has.
        binary: Whether the features are binary, and so may lie between 0 and 1.
    """

    weight: Float[Array, " k"]
    table: Float[Array, "k categories"]
    _lost: tuple[Array, Array]  # what rounding took from the two, as in Moments
    n_categories: tuple[int, ...] = static()
    binary: bool = static()

    def merge(self, other: "Counts") -> "Counts":
        """The same as :func:`merge`."""
        return merge(self, other)


class Discrete(Record):
    """log P(xⱼ = c | k), laid out as ``Counts.table`` is, and the class priors."""

    log_probabilities: Float[Array, "k categories"]
    priors: Float[Array, " k"]
    n_categories: tuple[int, ...] = static()
    binary: bool = static()


@compiled("n_classes")
def fit_bernoulli(
    X: Rows,
    y: Labels,
    n_classes: int,
    *,
    alpha: Real[ArrayLike, "#d"] = 1.0,
    weights: Weights = None,
    priors: PerClass | None = None,
) -> Discrete:
    """Binary features: pₖⱼ = (ones + alpha) / (rows + 2·alpha). Values must lie in [0, 1]."""
    return from_counts(count(X, y, n_classes, weights=weights), alpha=alpha, priors=priors)


@compiled("n_classes", "n_categories")
def fit_categorical(
    X: Rows,
    y: Labels,
    n_classes: int,
    n_categories: int | Sequence[int],
    *,
    alpha: Real[ArrayLike, "#d"] = 1.0,
    weights: Weights = None,
    priors: PerClass | None = None,
) -> Discrete:
    """Categorical features, coded from 0. ``n_categories`` is one number, or one a feature."""
    counts = count(X, y, n_classes, n_categories, weights=weights)
    return from_counts(counts, alpha=alpha, priors=priors)


@compiled("n_classes", "n_categories")
def count(
    X: Rows,
    y: Labels,
    n_classes: int,
    n_categories: int | Sequence[int] | None = None,
    *,
    weights: Weights = None,
) -> Counts:
    """Count categories by class in one pass. Without ``n_categories``, features are binary."""
    X = _checks.rows(X)
    y, weights = _checks.per_row("y", y, X), _checks.weights(weights, X)
    _checks.whole("n_classes", n_classes, 1)
    binary, d = n_categories is None, X.shape[1]
    sizes: tuple[Any, ...] = (
        n_categories if isinstance(n_categories, tuple) else (2 if binary else n_categories,) * d
    )
    if len(sizes) != d:
        raise ValueError(f"n_categories must have one entry for each of {d} features; got {sizes}.")
    for size in set(sizes):
        _checks.whole("n_categories", size, 1)
    dtype = working_dtype(X)
    _checks.room("The table of counts", (n_classes, sum(sizes)), dtype, "Number categories from 0")

    weight, table, strays = tables.count((X, y, weights), n_classes, sizes, binary, dtype)
    fault = _status.first(
        _status.of_labels(y, n_classes, weights),
        _status.flag_column(strays > 0, Status.BAD_CATEGORY),
    )
    lost = jnp.zeros_like(weight), jnp.zeros_like(table)
    return Counts(
        weight=weight, table=table, _lost=lost, n_categories=sizes, binary=binary, fault=fault
    )


@compiled()
def merge(a: Counts, b: Counts) -> Counts:
    """The counts of two sets of rows together. A feature gets the larger number of categories."""
    if (len(a.weight), len(a.n_categories), a.binary) != (
        len(b.weight),
        len(b.n_categories),
        b.binary,
    ):
        raise ValueError(f"Only counts of the same classes and features merge; got {a} and {b}.")
    sizes = tuple(map(max, a.n_categories, b.n_categories))
    dtype = working_dtype(a.table, b.table)

    def widen(c: Counts, table: Array) -> Array:
        moves = np.repeat(tables.starts(sizes) - tables.starts(c.n_categories), c.n_categories)
        wide = jnp.zeros((len(table), sum(sizes)), dtype)
        return wide.at[:, np.arange(len(moves)) + moves].set(table.astype(dtype))

    weight = add_pairs(*((c.weight.astype(dtype), c._lost[0].astype(dtype)) for c in (a, b)))
    table = add_pairs(*((widen(c, c.table), widen(c, c._lost[1])) for c in (a, b)))
    return a.replace(
        weight=weight[0],
        table=table[0],
        _lost=(weight[1], table[1]),
        n_categories=sizes,
        fault=_status.first(a.fault, b.fault),
    )


@compiled()
def from_counts(
    counts: Counts, *, alpha: Real[ArrayLike, "#d"] = 1.0, priors: PerClass | None = None
) -> Discrete:
    """The classifier for ``counts``. ``alpha``, one number or one a feature, is added to each."""
    _checks.single(counts)
    _checks.whole("The number of classes", len(counts.weight), 2)
    d, dtype = len(counts.n_categories), counts.table.dtype
    if jnp.shape(alpha) not in ((), (d,)):
        raise ValueError(f"alpha must be a number, or one for each of {d} features.")
    feature = np.repeat(np.arange(d), counts.n_categories)
    alpha = jnp.broadcast_to(jnp.asarray(alpha, dtype), d)
    totals = counts.weight[:, None] + (alpha * np.array(counts.n_categories, dtype))[None]
    priors, bad_priors = _posterior.priors_of(counts.weight, priors)
    return Discrete(
        log_probabilities=log(divide(counts.table + alpha[feature][None], totals[:, feature])),
        priors=priors,
        n_categories=counts.n_categories,
        binary=counts.binary,
        fault=_status.first(counts.fault, _status.of_options(penalties=[alpha]), bad_priors),
    )


@compiled("missing", "unknown")
def scores(
    model: Discrete, X: Points, *, missing: str = "error", unknown: str = "error"
) -> Float[Array, "*n k"]:
    """log P(x | k) + log P(k).

    A category in range that training never saw gets its smoothed probability. A NaN (``missing``),
    or a value that is out of range (``unknown``), makes its row NaN under ``"error"``, and is left
    out of the row's sum under ``"marginalize"``. A row that every class rules out is NaN.
    """
    return _apply(_posterior.scores, model, X, missing, unknown)


@compiled("missing", "unknown")
def predict(
    model: Discrete, X: Points, *, missing: str = "error", unknown: str = "error"
) -> Int[Array, "*n"]:
    """The most probable class of each row, or −1 for a row that cannot be scored."""
    return _apply(_posterior.labels, model, X, missing, unknown)


@compiled("missing", "unknown")
def predict_log_proba(
    model: Discrete, X: Points, *, missing: str = "error", unknown: str = "error"
) -> Float[Array, "*n k"]:
    """log P(k | x)."""
    return _apply(_posterior.log_proba, model, X, missing, unknown)


@compiled("missing", "unknown")
def predict_proba(
    model: Discrete, X: Points, *, missing: str = "error", unknown: str = "error"
) -> Float[Array, "*n k"]:
    """P(k | x)."""
    return _apply(_posterior.proba, model, X, missing, unknown)


def _apply(
    decide: Callable[[Array], Any], model: Discrete, X: Points, missing: str, unknown: str
) -> Any:
    X = _checks.points(X, model, len(model.n_categories))
    _checks.choice("missing", missing, _checks.POLICIES)
    _checks.choice("unknown", unknown, _checks.POLICIES)

    def finish(offsets: Array, block: Any) -> Any:
        sums, (x, known) = block
        excused = jnp.where(jnp.isnan(x), missing == "marginalize", unknown == "marginalize")
        usable = (known | excused).all(1, keepdims=True)
        return decide(jnp.where(usable, sums + offsets.astype(sums.dtype)[None], jnp.nan))

    offsets = _status.spoil(model.fault, log(model.priors))
    table = model.log_probabilities, model.n_categories, model.binary
    return map_points(lambda X: tables.map_lookups(finish, offsets, X, *table), X)
