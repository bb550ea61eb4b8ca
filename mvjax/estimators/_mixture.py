"""scikit-learn's Gaussian mixture."""

import functools
from typing import Literal, Self, get_args

import jax
import numpy as np
from sklearn.base import DensityMixin
from sklearn.cluster import KMeans, kmeans_plusplus
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import assert_all_finite, check_random_state
from sklearn.utils.validation import check_is_fitted

from mvjax import mixture
from mvjax._src.core import checks
from mvjax._src.core.feature_names import keeps_names
from mvjax._src.core.records import Record
from mvjax._src.io.host_types import NumbersLike, NumpyOrJax, RowsLike
from mvjax._src.io.staging import HostBatch, padded_length
from mvjax._src.models.discriminant.kinds import Kind, moments_needed
from mvjax._src.models.mixture.em import EmInputs, Run, likeliest_run
from mvjax._src.models.mixture.model import count_parameters, of_moments
from mvjax._src.solvers.regularisation import Regularisation
from mvjax.estimators import _conventions
from mvjax.estimators._base import MENDED_BY_MORE_ROWS, Estimator, atomic, attribute
from mvjax.estimators._failed_rows import has_no_label, is_nan, not_finite
from mvjax.estimators._warnings import status_of, warn
from mvjax.mixture import Mixture

CovarianceType = Literal["full", "tied", "diag", "spherical"]
Start = Literal["kmeans", "k-means++", "random", "random_from_data"]

_KINDS: dict[CovarianceType, Kind] = {
    "full": "quadratic",
    "tied": "linear",
    "diag": "naive_bayes",
    "spherical": "naive_bayes",  # shrunk in full, so that each component has one variance
}
_COLLAPSED = (
    "Fitting the mixture model failed because some components have ill-defined empirical "
    "covariance (for instance caused by singleton or collapsed samples). Try to decrease the "
    "number of components, increase reg_covar, or scale the input data."
)


class GaussianMixture(DensityMixin, Estimator):
    """A mixture of normals, fitted by EM. A ``random_state`` gives scikit-learn's starts.

    Args:
        n_components: How many normals to mix.
        covariance_type: ``"full"``, ``"tied"``, ``"diag"`` or ``"spherical"``.
        tol: Stop once the mean log-density changes by less than this.
        reg_covar: What is added to each variance.
        max_iter: The most EM steps for each start.
        n_init: How many starts to run. The likeliest result is kept.
        init_params: How rows are first assigned to components.
        weights_init, means_init, precisions_init: Parameters that replace those of the start.
        random_state: The seed of the starts, and of ``sample``.
        warm_start: Whether ``fit`` goes on from the last fit.
        verbose, verbose_interval: Whether to print the log-density, and after how many steps.
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: CovarianceType = "full",
        tol: float = 1e-3,
        reg_covar: float = 1e-6,
        max_iter: int = 100,
        n_init: int = 1,
        init_params: Start = "kmeans",
        weights_init: NumbersLike | None = None,
        means_init: NumbersLike | None = None,
        precisions_init: NumbersLike | None = None,
        random_state: int | np.random.RandomState | None = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval

    weights_ = attribute(lambda self: self.model_.weights)
    means_ = attribute(lambda self: self.model_.means)
    covariances_ = attribute(lambda self: self._shaped(self.model_.covariances))
    precisions_ = attribute(
        lambda self: self._shaped(_conventions.precisions(self.model_.components))
    )
    precisions_cholesky_ = attribute(
        lambda self: self._shaped(_conventions.precision_factors(self.model_.components))
    )

    def fit(self, X: RowsLike, y: object = None, sample_weight: NumbersLike | None = None) -> Self:
        """Run EM from each start, and keep the likeliest. A weight counts copies of its row."""
        last_fit = vars(self).get("model_") if self.warm_start else None
        return self._fit_from(X, sample_weight, last_fit)

    def fit_predict(
        self, X: RowsLike, y: object = None, sample_weight: NumbersLike | None = None
    ) -> NumpyOrJax:
        """Fit, and give the most probable component of each row."""
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        return self.fit(X, **weights).predict(X)

    def predict(self, X: RowsLike) -> NumpyOrJax:
        """The most probable component of each row."""
        return self._score(mixture.predict, X, failed=has_no_label)

    def predict_proba(self, X: RowsLike) -> NumpyOrJax:
        """Each row's posterior probability of each component."""
        return self._score(mixture.predict_proba, X, failed=not_finite)

    def score_samples(self, X: RowsLike) -> NumpyOrJax:
        """Each row's log-density."""
        return self._score(mixture.logpdf, X, failed=is_nan)

    def score(self, X: RowsLike, y: object = None) -> float:
        """The rows' mean log-density."""
        return float(np.mean(np.asarray(self.score_samples(X)), dtype=float))

    def bic(self, X: RowsLike) -> float:
        """The Bayesian information criterion on these rows. Lower is better."""
        densities = np.asarray(self.score_samples(X), float)
        return float(self._n_parameters() * np.log(len(densities)) - 2 * densities.sum())

    def aic(self, X: RowsLike) -> float:
        """Akaike's information criterion on these rows. Lower is better."""
        densities = np.asarray(self.score_samples(X), float)
        return float(2 * self._n_parameters() - 2 * densities.sum())

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Random rows and their components, in the order of the components."""
        check_is_fitted(self)
        checks.whole_number("Invalid value for 'n_samples': it", n_samples, 1)
        seed = check_random_state(self.random_state).randint(2**31)
        with self._precision_scope():
            drawn = mixture.sample(jax.random.key(seed), self.model_, padded_length(n_samples))
        X, labels = jax.device_get(drawn)
        order = np.argsort(labels[:n_samples], stable=True)
        return X[order], labels[order]

    @keeps_names
    @atomic
    def _fit_from(self, X: RowsLike, weights: NumbersLike | None, last_fit: Mixture | None) -> Self:
        rows = self._training_batch(X, weights)
        if rows.weights is not None:  # so that rows with no weight take no part in the starts
            weights = np.asarray(rows.weights, float)
            if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
                raise ValueError("sample_weight must be finite, not negative, and not all zero.")
            kept = slice(None) if weights.all() else weights != 0
            rows = HostBatch(rows.X[kept], weights=weights[kept])
        self._check_arguments(len(rows.X))
        self._check_start(rows.X.shape[1])
        settings = _KINDS[self.covariance_type], self.n_components
        if last_fit and (last_fit.components.kind, len(last_fit.weights)) != settings:
            raise ValueError(
                "warm_start goes on from the last fit, which had another covariance_type or "
                "n_components. Set warm_start=False to start anew."
            )
        seeds = [check_random_state(self.random_state)] * (1 if last_fit else self.n_init)
        job = EmInputs(rows, self._options(), float(self.tol))
        start_from = functools.partial(self._start, last_fit, rows)
        with self._precision_scope():
            model, history = likeliest_run(start_from, seeds, job, self.max_iter, self._watch)
            self._set_model(model, final=True)
        self.lower_bounds_ = [float(bound) for bound in jax.device_get(history)]
        self.n_iter_, self.lower_bound_ = len(self.lower_bounds_), float(model.log_likelihood)
        self.converged_ = bool(model.converged)
        if self.max_iter and not self.converged_:
            warn(
                "Best performing initialization did not converge. Try different init parameters, "
                "or increase max_iter, tol, or check for degenerate data.",
                ConvergenceWarning,
            )
        return self

    def _check_arguments(self, n_rows: int) -> None:
        checks.choice("covariance_type", self.covariance_type, get_args(CovarianceType))
        checks.choice("init_params", self.init_params, get_args(Start))
        for name, least in ("n_components", 1), ("n_init", 1), ("max_iter", 0):
            checks.whole_number(name, getattr(self, name), least)
        if not (self.tol >= 0 and self.reg_covar >= 0):
            raise ValueError(
                f"tol and reg_covar must not be negative; got {self.tol} and {self.reg_covar}."
            )
        if n_rows < max(2, self.n_components):
            raise ValueError(
                "Expected n_samples >= n_components, and at least 2, but got "
                f"n_components = {self.n_components}, n_samples = {n_rows}."
            )

    def _check_start(self, d: int) -> None:
        """Check the parameters that were given to start from."""
        k, form = self.n_components, self.covariance_type
        shapes = {"full": (k, d, d), "tied": (d, d), "diag": (k, d), "spherical": (k,)}
        for name, given, shape in [
            ("weights", self.weights_init, (k,)),
            ("means", self.means_init, (k, d)),
            (f"{form} precision", self.precisions_init, shapes[form]),
        ]:
            if given is not None and np.shape(given) != shape:
                raise ValueError(
                    f"The parameter '{name}' should have the shape of {shape}, but got "
                    f"{np.shape(given)}."
                )
        if self.weights_init is not None and (weights := np.asarray(self.weights_init)).min() < 0:
            raise ValueError(
                "The parameter 'weights' should be in the range [0, 1], but got max value "
                f"{weights.max():.5f}, min value {weights.min():.5f}."
            )
        if self.precisions_init is not None:
            matrices = form in ("full", "tied")
            if not _conventions.are_precisions(self.precisions_init, matrices=matrices):
                wanted = "symmetric, positive-definite" if matrices else "positive"
                raise ValueError(f"'{form} precision' should be {wanted}.")

    def _raise_if_faulty(self, record: Record) -> None:
        try:
            super()._raise_if_faulty(record)
        except ValueError as error:
            if status_of(record) in MENDED_BY_MORE_ROWS:
                error.args = (f"{_COLLAPSED} {error}",)
            raise

    def _options(self) -> Regularisation:
        spherical = self.covariance_type == "spherical"
        return Regularisation.given(
            shrinkage=float(spherical), target="spherical", ridge=float(self.reg_covar)
        )

    def _watch(self, run: Run) -> None:
        """Raise for a fault in any run, as scikit-learn does, and print progress if asked."""
        self._raise_if_faulty(run.model)
        steps = len(run.history)
        if self.verbose and steps and steps % self.verbose_interval == 0:
            print(f"  Iteration {steps}: mean log-density {float(run.history[-1]):.5f}")

    def _start(
        self, last_fit: Mixture | None, rows: HostBatch, rng: np.random.RandomState
    ) -> Mixture:
        """The ``last_fit``; or else the given parameters, with the rest from a drawn start."""
        if last_fit:
            return last_fit.replace(converged=jax.device_put(np.False_))
        kind = _KINDS[self.covariance_type]
        given = {"weights": self.weights_init, "means": self.means_init}
        if self.precisions_init is not None:
            given["covariances"] = _conventions.mixture_covariances(
                self.precisions_init, self.covariance_type, rows.X.shape[1]
            )
        dtype = np.float64 if self._double_ else np.float32
        parameters = {name: np.asarray(a, dtype) for name, a in given.items() if a is not None}
        if len(parameters) < 3:
            form = moments_needed(kind)._asdict()
            assigned = self._assign(rows, rng)
            moments = self._moments_of(assigned, self.n_components, **form)
            first = of_moments(moments, assigned, kind, self._options())
            if not parameters:
                return first
            covariances = first.covariances[0] if kind == "linear" else first.covariances
            found = {"weights": first.weights, "means": first.means, "covariances": covariances}
            parameters = jax.device_get(found) | parameters
        return mixture.from_parameters(**parameters, kind=kind)

    def _assign(self, rows: HostBatch, rng: np.random.RandomState) -> HostBatch:
        """The rows with their first memberships, drawn from ``rng`` as scikit-learn draws them."""
        X, w, k = np.asarray(rows.X), rows.weights, self.n_components
        assert_all_finite(X, input_name="X")
        if self.init_params == "kmeans":
            clusters = KMeans(k, n_init=1, random_state=rng).fit(X, sample_weight=w)
            return HostBatch(X, clusters.labels_, w)
        if self.init_params == "random":
            shares = rng.uniform(size=(len(X), k))
            return HostBatch(X, shares / shares.sum(1, keepdims=True), w)
        if self.init_params == "k-means++":
            _, chosen = kmeans_plusplus(X, k, sample_weight=w, random_state=rng)
        else:
            chosen = rng.choice(len(X), k, replace=False, p=None if w is None else w / w.sum())
        return HostBatch(X[chosen], np.arange(k, dtype=np.int32))

    def _shaped(self, each: jax.Array) -> jax.Array:
        """An array for each covariance, without the axes that ``covariance_type`` repeats along."""
        if self.covariance_type == "spherical":
            return each[:, 0]
        return each[0] if self.covariance_type == "tied" else each

    def _n_parameters(self) -> int:
        return int(count_parameters(self.model_.components, self._options()))
