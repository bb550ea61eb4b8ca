"""Naive Bayes for binary and categorical features."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Real

from mvjax._src.core import checks, faults, validators
from mvjax._src.core.checks import Labels, PerClass, Points, Policy, Rows, Weights
from mvjax._src.core.compiled import compiled
from mvjax._src.core.dtypes import cast_floats, working_dtype
from mvjax._src.core.records import Record, static
from mvjax._src.core.status import Status
from mvjax._src.linalg.arithmetic import Compensated, safe_divide, safe_log
from mvjax._src.models.priors import priors_of
from mvjax._src.moments.float_range import of_large_weights
from mvjax._src.ops.count_categories import TableLayout, count_categories, first_columns
from mvjax._src.ops.look_up import Lookup, look_up
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.outputs import Output, Ranking, Top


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
    _lost: tuple[Array, Array]  # the rounding error of each of the two, as in Moments
    n_categories: tuple[int, ...] = static()
    binary: bool = static()

    def merge(self, other: "Counts") -> "Counts":
        """The counts of both sets of rows together, as :func:`merge` gives them."""
        return merge(self, other)


class Discrete(Record):
    """log P(xⱼ = c | k), laid out as ``Counts.table`` is, and the class priors."""

    log_probabilities: Float[Array, "k categories"]
    priors: Float[Array, " k"]
    n_categories: tuple[int, ...] = static()
    binary: bool = static()


@compiled("n_classes", "missing")
def fit_bernoulli(
    X: Rows,
    y: Labels,
    n_classes: int,
    *,
    alpha: Real[ArrayLike, "#d"] = 1.0,
    weights: Weights = None,
    priors: PerClass | None = None,
    missing: Policy = "error",
) -> Discrete:
    """Fit naive Bayes to binary features: pₖⱼ = (ones + alpha) / (rows + 2·alpha).

    Args:
        X: n × d values in [0, 1]. A fraction counts toward both 0 and 1.
        y: Each row's class, from 0; or its n × k memberships, which multiply its weight.
        n_classes: How many classes there are, those with no rows included.
        alpha: What is added to every count: one number, or one for each feature.
        weights: How many copies of each row there are; by default one.
        priors: Class probabilities; by default each class's share of the weight.
        missing: With ``"marginalize"``, a NaN counts toward nothing in its feature. Its row still
            counts in the others, and in the priors.

    Returns:
        The classifier. If it cannot be fitted, its ``status`` says why and it scores NaN.

    >>> mv.discrete.fit_bernoulli(X > 3, y, 3).log_probabilities.shape
    (3, 8)
    """
    counts = count(X, y, n_classes, weights=weights, missing=missing)
    return from_counts(counts, alpha=alpha, priors=priors)


@compiled("n_classes", "n_categories", "missing")
def fit_categorical(
    X: Rows,
    y: Labels,
    n_classes: int,
    n_categories: int | Sequence[int],
    *,
    alpha: Real[ArrayLike, "#d"] = 1.0,
    weights: Weights = None,
    priors: PerClass | None = None,
    missing: Policy = "error",
) -> Discrete:
    """Fit naive Bayes to categorical features.

    Args:
        X: n × d categories, coded from 0.
        y: Each row's class, from 0; or its n × k memberships, which multiply its weight.
        n_classes: How many classes there are, those with no rows included.
        n_categories: How many categories there are: one number, or one for each feature.
        alpha: What is added to every count: one number, or one for each feature.
        weights: How many copies of each row there are; by default one.
        priors: Class probabilities; by default each class's share of the weight.
        missing: With ``"marginalize"``, a NaN counts toward nothing in its feature. Its row still
            counts in the others, and in the priors.

    Returns:
        The classifier. If it cannot be fitted, its ``status`` says why and it scores NaN.

    >>> mv.discrete.fit_categorical(X.astype(int), y, 3, 8).log_probabilities.shape
    (3, 32)
    """
    counts = count(X, y, n_classes, n_categories, weights=weights, missing=missing)
    return from_counts(counts, alpha=alpha, priors=priors)


@compiled("n_classes", "n_categories", "missing")
def count(
    X: Rows,
    y: Labels,
    n_classes: int,
    n_categories: int | Sequence[int] | None = None,
    *,
    weights: Weights = None,
    missing: Policy = "error",
) -> Counts:
    """Count categories by class, in one pass.

    Args:
        X, y, n_classes, weights, missing: As in :func:`fit_categorical`.
        n_categories: One number, or one for each feature. Without it, features are binary.

    Returns:
        Counts, which merge with those of other rows.

    >>> mv.discrete.count(X > 3, y, 3).weight.tolist()
    [50.0, 50.0, 50.0]
    """
    rows = Batch.checked(X, y, weights)
    checks.whole_number("n_classes", n_classes, 1)
    checks.choice("missing", missing, checks.POLICIES)
    binary, d = n_categories is None, rows.X.shape[1]
    given = 2 if n_categories is None else n_categories
    sizes = tuple(given) if isinstance(given, Sequence) else (given,) * d
    if len(sizes) != d:
        raise ValueError(f"n_categories must have one entry for each of {d} features; got {sizes}.")
    for size in set(sizes):
        checks.whole_number("n_categories", size, 1)
    dtype = working_dtype(rows.X)
    checks.size_limit(
        "The table of counts", (n_classes, sum(sizes)), dtype, "Number categories from 0"
    )

    layout = TableLayout(n_classes=n_classes, n_categories=sizes, binary=binary, missing=missing)
    weight, table, strays = count_categories(layout, rows)
    fault = faults.first(
        rows.value_checks(n_classes),
        of_large_weights(weight),
        faults.flag_column(strays > 0, Status.BAD_CATEGORY),
    )
    lost = jnp.zeros_like(weight), jnp.zeros_like(table)
    return Counts(
        weight=weight, table=table, _lost=lost, n_categories=sizes, binary=binary, fault=fault
    )


@compiled()
def merge(a: Counts, b: Counts) -> Counts:
    """The counts of two sets of rows together.

    Args:
        a, b: Counts of the same classes and features.

    Returns:
        Their sum, in which a feature has the larger of its two numbers of categories.

    >>> counts = mv.discrete.count(X > 3, y, 3)
    >>> mv.discrete.merge(counts, counts).weight.tolist()
    [100.0, 100.0, 100.0]
    """
    if (len(a.weight), len(a.n_categories), a.binary) != (
        len(b.weight),
        len(b.n_categories),
        b.binary,
    ):
        raise ValueError(f"Only counts of the same classes and features merge; got {a} and {b}.")
    sizes = tuple(map(max, a.n_categories, b.n_categories))
    dtype = working_dtype(a.table, b.table)

    def totals(counts: Counts) -> tuple[Compensated, Compensated]:
        """The weight, and the table with a column for each of ``sizes``' categories."""
        weight, table = map(Compensated, (counts.weight, counts.table), counts._lost)
        own = counts.n_categories
        columns = np.arange(sum(own)) + np.repeat(first_columns(sizes) - first_columns(own), own)
        wide = jnp.zeros((len(counts.weight), sum(sizes)), dtype)
        weight, table = cast_floats((weight, table), dtype)
        return weight, jax.tree.map(wide.at[:, columns].set, table)

    weight, table = map(Compensated.plus, totals(a), totals(b))
    return a.replace(
        weight=weight.value,
        table=table.value,
        _lost=(weight.error, table.error),
        n_categories=sizes,
        fault=faults.first(a.fault, b.fault, of_large_weights(weight.value)),
    )


@compiled()
def from_counts(
    counts: Counts, *, alpha: Real[ArrayLike, "#d"] = 1.0, priors: PerClass | None = None
) -> Discrete:
    """Fit naive Bayes to counts, such as those of a stream.

    Args:
        counts: The result of :func:`count`.
        alpha, priors: As in :func:`fit_categorical`.

    Returns:
        The classifier.

    >>> mv.discrete.from_counts(mv.discrete.count(X > 3, y, 3)).priors.shape
    (3,)
    """
    checks.not_a_stack(counts)
    checks.whole_number("The number of classes", len(counts.weight), 2)
    d, dtype = len(counts.n_categories), counts.table.dtype
    if jnp.shape(alpha) not in ((), (d,)):
        raise ValueError(f"alpha must be a number, or one for each of {d} features.")
    feature = np.repeat(np.arange(d), counts.n_categories)
    alpha = jnp.broadcast_to(jnp.asarray(alpha, dtype), d)
    seen = jax.ops.segment_sum(counts.table.T, feature, d, indices_are_sorted=True).T
    totals = seen + (alpha * np.array(counts.n_categories, dtype))[None]
    priors, bad_priors = priors_of(counts.weight, priors)
    never_seen = (totals == 0) & (counts.weight[:, None] > 0)
    return Discrete(
        log_probabilities=safe_log(
            safe_divide(counts.table + alpha[feature][None], totals[:, feature])
        ),
        priors=priors,
        n_categories=counts.n_categories,
        binary=counts.binary,
        fault=faults.first(
            counts.fault,
            validators.of_options(penalties=[alpha, totals]),
            bad_priors,
            faults.flag_column(never_seen, Status.TOO_FEW_ROWS, by_class=True),
        ),
    )


@compiled("missing", "unknown")
def scores(
    model: Discrete, X: Points, *, missing: Policy = "error", unknown: Policy = "error"
) -> Float[Array, "*n k"]:
    """log P(x | k) + log P(k). A category that training never saw gets its smoothed probability.

    Args:
        model: The classifier.
        X: Points of d features, with any leading axes.
        missing, unknown: What a NaN, or a value that is out of range, does: ``"error"`` fails its
            row, and ``"marginalize"`` leaves the feature out of that row's score.

    Returns:
        k scores for each point; NaN for one that fails, or that every class rules out.

    >>> model = mv.discrete.fit_bernoulli(X > 3, y, 3)
    >>> mv.discrete.scores(model, X > 3).shape
    (150, 3)
    """
    return _score(model, X, "scores", missing, unknown)


@compiled("missing", "unknown")
def predict(
    model: Discrete, X: Points, *, missing: Policy = "error", unknown: Policy = "error"
) -> Int[Array, "*n"]:
    """The most probable class of each point.

    Args:
        model: The classifier.
        X: Points of d features, with any leading axes.
        missing, unknown: What a NaN, or a value that is out of range, does: ``"error"`` fails its
            row, and ``"marginalize"`` leaves the feature out of that row's score.

    Returns:
        An int32 label for each point; −1 for one that cannot be scored.

    >>> model = mv.discrete.fit_bernoulli(X > 3, y, 3)
    >>> int(mv.discrete.predict(model, X > 3)[0])
    0
    """
    return _score(model, X, "labels", missing, unknown)


@compiled("missing", "unknown")
def predict_log_proba(
    model: Discrete, X: Points, *, missing: Policy = "error", unknown: Policy = "error"
) -> Float[Array, "*n k"]:
    """The log posteriors log P(k | x).

    Args:
        model: The classifier.
        X: Points of d features, with any leading axes.
        missing, unknown: What a NaN, or a value that is out of range, does: ``"error"`` fails its
            row, and ``"marginalize"`` leaves the feature out of that row's score.

    Returns:
        k values for each point; NaN for one that cannot be scored.

    >>> model = mv.discrete.fit_bernoulli(X > 3, y, 3)
    >>> mv.discrete.predict_log_proba(model, X > 3).shape
    (150, 3)
    """
    return _score(model, X, "log_proba", missing, unknown)


@compiled("missing", "unknown")
def predict_proba(
    model: Discrete, X: Points, *, missing: Policy = "error", unknown: Policy = "error"
) -> Float[Array, "*n k"]:
    """The posterior probabilities P(k | x).

    Args:
        model: The classifier.
        X: Points of d features, with any leading axes.
        missing, unknown: What a NaN, or a value that is out of range, does: ``"error"`` fails its
            row, and ``"marginalize"`` leaves the feature out of that row's score.

    Returns:
        k probabilities for each point; NaN for one that cannot be scored.

    >>> model = mv.discrete.fit_bernoulli(X > 3, y, 3)
    >>> mv.discrete.predict_proba(model, X > 3).shape
    (150, 3)
    """
    return _score(model, X, "proba", missing, unknown)


@compiled("k", "missing", "unknown")
def top_k(
    model: Discrete, X: Points, k: int, *, missing: Policy = "error", unknown: Policy = "error"
) -> Ranking:
    """The ``k`` most probable classes of each point.

    Args:
        model: The classifier.
        X: Points of d features, with any leading axes.
        k: How many classes to keep for each point.
        missing, unknown: What a NaN, or a value that is out of range, does: ``"error"`` fails its
            row, and ``"marginalize"`` leaves the feature out of that row's score.

    Returns:
        The pair ``(labels, log_proba)``, as in :func:`mvjax.discriminant.top_k`.

    >>> model = mv.discrete.fit_bernoulli(X > 3, y, 3)
    >>> mv.discrete.top_k(model, X > 3, 2).labels.shape
    (150, 2)
    """
    checks.whole_number("k", k, 1, model.priors.shape[-1])
    return _score(model, X, Top(k), missing, unknown)


# Any: an array for every output but Top.
def _score(model: Discrete, X: Points, output: Output, missing: Policy, unknown: Policy) -> Any:
    X = checks.points(X, model, len(model.n_categories))
    checks.choice("missing", missing, checks.POLICIES)
    checks.choice("unknown", unknown, checks.POLICIES)
    layout = TableLayout(
        n_classes=len(model.priors),
        n_categories=model.n_categories,
        binary=model.binary,
        missing=missing,
    )
    lookup = Lookup(
        layout=layout,
        table=model.log_probabilities,
        offsets=faults.nan_if_faulty(model.fault, safe_log(model.priors)),
        output=output,
        unknown=unknown,
    )
    return look_up.at_points(lookup, X)
