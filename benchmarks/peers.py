"""The main jobs on NumPy rows: through scikit-learn, SciPy, intelex and the wrappers."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import stats
from sklearn import discriminant_analysis, linear_model, naive_bayes

import mvjax as mv
from benchmarks import plain
from mvjax import estimators


class Contender(NamedTuple):
    """What to time, and the part of its result to compare."""

    run: Callable[[], Any]
    answer: Callable[[Any], Any] = lambda result: result


WRAPPER = "wrapper"
LDA = discriminant_analysis.LinearDiscriminantAnalysis
QDA = discriminant_analysis.QuadraticDiscriminantAnalysis


def contenders(
    job: str, X: np.ndarray, y: np.ndarray, p: plain.Parameters, model: Any
) -> dict[str, Contender]:
    """Each peer that does ``job``, with its fastest solver, and mvjax's wrapper."""

    def fits(attribute: str, y: Any, **candidates: Any) -> dict[str, Contender]:
        return {
            name: Contender(
                functools.partial(e.fit, X, y), lambda e: np.asarray(getattr(e, attribute))
            )
            for name, e in candidates.items()
        }

    def predictions(ours: Any, theirs: Any, **attributes: Any) -> dict[str, Contender]:
        """Both score the same parameters as the function does."""
        shape = {"classes_": np.arange(len(p.means)), "n_features_in_": X.shape[1]}
        vars(ours).update(shape, model_=model, _double_=X.dtype == np.float64)
        vars(theirs).update(shape, **attributes)
        return {
            WRAPPER: Contender(lambda: ours.predict(X)),
            "scikit-learn": Contender(lambda: theirs.predict(X)),
        }

    def named(ours: Any, theirs: Any) -> dict[str, Any]:
        return {WRAPPER: ours, "scikit-learn": theirs}

    priors = np.full(len(p.means), 1 / len(p.means), X.dtype)
    intelex = importlib.util.find_spec("sklearnex") is not None
    match job:
        case "quadratic_predict":
            scalings, rotations = np.linalg.eigh(p.covariances)
            attributes = {"scalings_": scalings, "rotations_": rotations, "priors_": priors}
            return predictions(
                estimators.GaussianDiscriminant(), QDA(), means_=p.means, **attributes
            )
        case "linear_predict":
            plane = p.slopes, -(p.slopes * p.means).sum(1) / 2
            coef, intercept = (a[1:] - a[:1] if len(a) == 2 else a for a in plane)
            return predictions(
                estimators.GaussianDiscriminant(), LDA(), coef_=coef, intercept_=intercept
            )
        case "naive_bayes_predict":
            attributes = {"theta_": p.means, "var_": p.variances, "class_prior_": priors}
            return predictions(estimators.GaussianNB(), naive_bayes.GaussianNB(), **attributes)
        case "quadratic_fit":
            theirs = QDA(solver="eigen", store_covariance=True)
            return fits(
                "covariance_", y, **named(estimators.QuadraticDiscriminantAnalysis(), theirs)
            )
        case "linear_fit":
            return fits(
                "covariance_",
                y,
                **named(estimators.LinearDiscriminantAnalysis(), LDA(solver="lsqr")),
            )
        case "fisher_fit":
            pair = named(estimators.LinearDiscriminantAnalysis(), LDA(solver="eigen"))
            return fits("explained_variance_ratio_", y, **pair)
        case "naive_bayes_fit":
            return fits("var_", y, **named(estimators.GaussianNB(), naive_bayes.GaussianNB()))
        case "log_density":
            normal = stats.multivariate_normal(p.means[0], p.covariances[0])
            return {
                WRAPPER: Contender(lambda: mv.stream.apply(mv.gaussian.logpdf, model, X)),
                "SciPy": Contender(lambda: normal.logpdf(X)),
            }
        case "covariance":
            from sklearn.covariance import EmpiricalCovariance

            pair = named(
                estimators.EmpiricalCovariance(), EmpiricalCovariance(store_precision=False)
            )
            if intelex:
                from sklearnex.preview.covariance import EmpiricalCovariance as Intel

                pair["intelex"] = Intel(store_precision=False)
            return fits("covariance_", None, **pair)
    pair = named(estimators.LinearRegression(), linear_model.Ridge(1e-9))
    if intelex:
        from sklearnex.linear_model import LinearRegression as Intel

        pair["intelex"] = Intel()
    return fits("coef_", y.astype(X.dtype), **pair)
