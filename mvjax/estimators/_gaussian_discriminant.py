"""A Gaussian classifier of any kind, with its regularisation given or cross-validated."""

from typing import Literal, Self

import numpy as np
from jax.typing import ArrayLike
from sklearn.model_selection import check_cv

from mvjax import discriminant
from mvjax._src.core import checks
from mvjax._src.core.checks import Policy
from mvjax._src.io.host_types import LabelsLike, NumbersLike, NumpyOrJax, RowsLike
from mvjax._src.io.staging import HostBatch
from mvjax._src.models.discriminant.kinds import Kind, moments_needed
from mvjax._src.moments.selection import renumber
from mvjax._src.solvers.regularisation import Regularisation
from mvjax._src.solvers.targets import Target
from mvjax.estimators._base import Folds, atomic, attribute, raise_unsupported
from mvjax.estimators._classifier import fitted_priors, read_labels
from mvjax.estimators._gaussian_classifier import GaussianClassifier
from mvjax.estimators._warnings import warn


class _DiscriminantOfAnyKind(GaussianClassifier):
    """What :class:`GaussianDiscriminant` shares with its cross-validated form."""

    kind: Kind
    ridge: ArrayLike
    priors: NumbersLike | None
    ddof: float

    means_ = attribute(lambda self: self.model_.means)
    covariances_ = attribute(lambda self: self.model_.covariances)
    priors_ = fitted_priors

    def decision_function(self, X: RowsLike) -> NumpyOrJax:
        """The kind's discriminants; for two classes, the second's lead over the first."""
        return self._as_decision_function(self._score_classes(discriminant.scores, X))

    def mahalanobis_sq(self, X: RowsLike) -> NumpyOrJax:
        """Each row's squared Mahalanobis distance to each class."""
        return self._score_classes(discriminant.mahalanobis_sq, X)


class GaussianDiscriminant(_DiscriminantOfAnyKind):
    """Any kind of Gaussian classifier, with the options of :func:`mvjax.discriminant.fit`.

    Args:
        kind: Which classifier to fit, as in :func:`mvjax.discriminant.fit`.
        pooling: How far, from 0 to 1, each covariance moves toward the pooled one.
        shrinkage: How far it then moves toward the target; or ``"auto"``, or ``"oas"``, which
            ``partial_fit`` can use too.
        target: ``"scaled"``, ``"diagonal"``, ``"spherical"`` or a d × d covariance.
        ridge: What is then added to each variance.
        priors: A probability for each class; by default its share of the rows.
        ddof: 0 for maximum likelihood; 1 for the unbiased divisor.
        missing: Whether NaN in a row to score is an ``"error"``, or left out (``"marginalize"``).
    """

    def __init__(
        self,
        kind: Kind = "quadratic",
        *,
        pooling: ArrayLike = 0.0,
        shrinkage: ArrayLike | Literal["auto", "oas"] | None = 0.0,
        target: Target = "scaled",
        ridge: ArrayLike = 0.0,
        priors: NumbersLike | None = None,
        ddof: float = 0,
        missing: Policy = "error",
    ) -> None:
        self.kind = kind
        self.pooling = pooling
        self.shrinkage = shrinkage
        self.target = target
        self.ridge = ridge
        self.priors = priors
        self.ddof = ddof
        self.missing = missing

    @atomic
    def partial_fit(
        self,
        X: RowsLike,
        y: LabelsLike,
        classes: LabelsLike | None = None,
        sample_weight: NumbersLike | None = None,
    ) -> Self:
        """Add rows to those seen so far. Without ``classes``, new labels join ``classes_``.

        ``classes_`` stays sorted, so a new label can move the columns of later results.
        """
        if classes is not None:
            return super().partial_fit(X, y, classes, sample_weight)
        _, seen = read_labels(y)
        if "classes_" in vars(self):
            self._add_classes(seen)
        return self._update(X, y, vars(self).get("classes_", seen), sample_weight, final=False)

    def _add_classes(self, labels: np.ndarray) -> None:
        """Give each of ``labels`` that is new an empty class, in its sorted place."""
        known = self.classes_
        if (known.dtype.kind in "OSUT") != (labels.dtype.kind in "OSUT"):
            raise ValueError(f"y mixes types of label: {labels.tolist()} after {known.tolist()}.")
        if np.isin(labels, known).all():
            return
        self.classes_ = np.union1d(known, labels)
        places = np.searchsorted(self.classes_, known).astype(np.int32)
        self._form_moments()
        with self._precision_scope():
            self.moments_ = renumber(self.moments_, places, len(self.classes_))

    def _fit_batch(self, rows: HostBatch, *, final: bool) -> None:
        shrinkage = 0.0 if self.shrinkage is None else self.shrinkage
        options = Regularisation.given(
            ddof=self.ddof,
            pooling=self.pooling,
            shrinkage=shrinkage,
            target=self.target,
            ridge=self.ridge,
        )
        source = self._rows_or_moments(rows, final=final, **moments_needed(self.kind)._asdict())
        used = self._fit_model(*source, self.kind, options.without_plain_zeros(), final=final)
        self.shrinkage_ = np.array(options.shrinkage if used is None else used)[()]


class GaussianDiscriminantCV(_DiscriminantOfAnyKind):
    """:class:`GaussianDiscriminant`, with pooling and shrinkage chosen by cross-validation.

    Each fold's moments are computed once and merged, so the grid costs only its scoring. Ties go
    to the first candidate, and singular ones are passed over with a warning.

    Args:
        kind: Which classifier to fit, as in :func:`mvjax.discriminant.fit`.
        poolings: The values of ``pooling`` to try.
        shrinkages: The values of ``shrinkage`` to try with each.
        target: What they shrink toward, as in :class:`GaussianDiscriminant`.
        ridge: What is then added to each variance.
        priors: A probability for each class; by default its share of the rows.
        ddof: 0 for maximum likelihood; 1 for the unbiased divisor.
        cv: As in scikit-learn, but its test sets must partition the rows. For groups, pass
            ``list(GroupKFold().split(X, y, groups))``.
        scoring: ``"accuracy"`` or ``"neg_log_loss"``.
        missing: Whether NaN in a row to score is an ``"error"``, or left out (``"marginalize"``).

    Attributes:
        pooling_, shrinkage_: The values chosen.
        best_score_: Their mean score.
        cv_scores_: Every score, as folds × poolings × shrinkages.
    """

    def __init__(
        self,
        kind: Kind = "quadratic",
        *,
        poolings: NumbersLike = (0.0, 0.25, 0.5, 0.75, 1.0),
        shrinkages: NumbersLike = (0.0, 0.01, 0.1, 0.3, 0.6),
        target: Target = "scaled",
        ridge: float = 0.0,
        priors: NumbersLike | None = None,
        ddof: float = 0,
        cv: Folds = None,
        scoring: Literal["accuracy", "neg_log_loss"] = "accuracy",
        missing: Policy = "error",
    ) -> None:
        self.kind = kind
        self.poolings = poolings
        self.shrinkages = shrinkages
        self.target = target
        self.ridge = ridge
        self.priors = priors
        self.ddof = ddof
        self.cv = cv
        self.scoring = scoring
        self.missing = missing

    partial_fit = property()  # type: ignore[assignment]  # folds need all the rows at once

    def _fit_batch(self, rows: HostBatch, *, final: bool) -> None:
        checks.choice("scoring", self.scoring, ("accuracy", "neg_log_loss"))
        if np.ndim(self.ridge):
            raise_unsupported(
                "ridge", self.ridge, "cross-validation takes one ridge for all classes"
            )
        self._add_moments(rows, **moments_needed(self.kind)._asdict())
        poolings, shrinkages = (np.ravel(a).astype(float) for a in (self.poolings, self.shrinkages))
        y = np.asarray(rows.labels)
        result = discriminant.cross_validate(
            rows.X,
            y,
            len(self.classes_),
            self._test_folds(y),
            weights=rows.weights,
            pooling=poolings[:, None],
            shrinkage=shrinkages[None],
            target=self.target,
            kind=self.kind,
            ridge=self.ridge,
            priors=self._validate_priors(self.priors),
            ddof=self.ddof,
        )
        self._raise_if_faulty(result)
        by_accuracy = self.scoring == "accuracy"
        self.cv_scores_ = np.array(result.accuracy) if by_accuracy else -np.array(result.log_loss)
        means = self.cv_scores_.mean(0)
        if np.isnan(means).all():
            raise ValueError(
                "Every candidate is singular on some fold, or a fold has no weight. Add shrinkages "
                "above zero or a ridge, or use fewer folds."
            )
        if np.nanmax(means) == -np.inf:
            raise ValueError(
                "The log loss is infinite: a class has prior 0, or rows in one fold alone. Add "
                "rows of that class, or use scoring='accuracy'."
            )
        if len(failed := np.argwhere(np.isnan(means))):
            pairs = [(float(poolings[i]), float(shrinkages[j])) for i, j in failed]
            warn(f"These (pooling, shrinkage) are singular on some fold, and left out: {pairs}.")
        i, j = np.unravel_index(np.nanargmax(means), means.shape)
        self.pooling_, self.shrinkage_, self.best_score_ = poolings[i], shrinkages[j], means[i, j]
        options = Regularisation.given(
            ddof=self.ddof,
            pooling=self.pooling_,
            shrinkage=self.shrinkage_,
            target=self.target,
            ridge=self.ridge,
        )
        self._fit_model(rows, self.moments_, self.kind, options, final=True)

    def _test_folds(self, y: np.ndarray) -> np.ndarray:
        """The row numbers of each test set, a line for each fold, padded with −1."""
        splits = list(check_cv(self.cv, y, classifier=True).split(y[:, None], y))
        tests = [np.asarray(test) for _, test in splits]
        covers = np.array_equal(np.sort(np.concatenate(tests)), np.arange(len(y)))
        if not covers or any(len(train) + len(test) != len(y) for train, test in splits):
            raise_unsupported(
                "cv", self.cv, "each row must be tested once, and train every other fold"
            )
        longest = max(map(len, tests))
        return np.stack([np.pad(t, (0, longest - len(t)), constant_values=-1) for t in tests])
