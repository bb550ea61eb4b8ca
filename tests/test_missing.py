from functools import partial

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from scipy import special, stats
from sklearn.exceptions import ConvergenceWarning
from support import (
    IRIS,
    SPECIES,
    WEIGHTS,
    blobs,
    class_parameters,
    close,
    log_posterior,
    repeated,
    with_gaps,
)

import mvjax as mv
from mvjax import discriminant, impute
from mvjax._passes.gaps.imputation import Normal, fill_gaps
from mvjax.estimators import GaussianImputer, QuadraticDiscriminantAnalysis

GAPPY = with_gaps(IRIS)
GAPPY[0], GAPPY[1] = np.nan, IRIS[1]


def conditional(x, mean, covariance):
    """A row completed by regression, and the covariance of what was filled in."""
    gap, seen = np.isnan(x), ~np.isnan(x)
    gain = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[np.ix_(seen, gap)]).T
    filled, spread = x.copy(), np.zeros_like(covariance)
    filled[gap] = mean[gap] + gain @ (x[seen] - mean[seen])
    spread[np.ix_(gap, gap)] = covariance[np.ix_(gap, gap)] - gain @ covariance[np.ix_(seen, gap)]
    return filled, spread


def primitives(jaxpr):
    """The names of a program's primitives, but for branches that lowering settles by platform."""
    names = set()
    for equation in jaxpr.eqns:
        if not equation.params.get("branches_platforms"):
            names.add(equation.primitive.name)
        names.update(*map(primitives, jaxprs_in_params(equation.params)))
    return names


@pytest.mark.parametrize("kind", ["quadratic", "linear", "naive_bayes", "spherical"])
def test_marginalising_scores_the_observed_features_alone(kind):
    model = discriminant.fit(IRIS, SPECIES, 3, kind=kind)
    result = discriminant.predict_log_proba(model, GAPPY, missing="marginalize")
    means, S, priors = class_parameters(IRIS, SPECIES, kind)
    for x, actual in zip(GAPPY, np.asarray(result), strict=True):
        seen = ~np.isnan(x)
        parameters = means[:, seen], S[:, seen][:, :, seen], priors
        close(actual, log_posterior(x[seen], *parameters) if seen.any() else np.log(priors))


@pytest.mark.parametrize("kind", ["linear", "nearest_mean", "inner_product"])
def test_scores_with_a_column_missing_are_those_of_the_model_without_it(kind):
    rows = np.where(np.arange(4) == 3, np.nan, IRIS)
    result = discriminant.scores(
        discriminant.fit(IRIS, SPECIES, 3, kind=kind), rows, missing="marginalize"
    )
    close(
        result,
        discriminant.scores(discriminant.fit(IRIS[:, :3], SPECIES, 3, kind=kind), IRIS[:, :3]),
    )


@pytest.mark.parametrize("refine", [True, False])
def test_densities_of_rows_with_few_gaps_and_many(refine):
    X = blobs(1500, 10)[0]
    rows = with_gaps(X, np.random.default_rng(1).random((1500, 1)) ** 3)
    mean, covariance = X.mean(0), np.cov(X.T)
    normal = mv.gaussian.from_covariance(mean, covariance)
    with mv.options(refine=refine):
        result = mv.gaussian.logpdf(normal, rows, missing="marginalize")
    expected = [
        stats.multivariate_normal.logpdf(x[seen], mean[seen], covariance[np.ix_(seen, seen)])
        if seen.any()
        else 0
        for x, seen in zip(rows, ~np.isnan(rows), strict=True)
    ]
    close(result, expected)


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("job", ["quadratic", "linear", "naive_bayes", "normal", "imputer"])
def test_without_refinement_gaps_make_no_branch_or_loop_on_a_value(job, gradient):
    if job == "imputer":
        model, score = impute.from_moments(mv.moments.compute(IRIS)), impute.transform
    elif job == "normal":
        model, score = mv.gaussian.fit(IRIS), partial(mv.gaussian.logpdf, missing="marginalize")
    else:
        model = discriminant.fit(IRIS, SPECIES, 3, kind=job)
        score = partial(discriminant.predict_log_proba, missing="marginalize")

    def total(X):
        return score(model, X).sum()

    rows = jax.ShapeDtypeStruct((1_000_003, 4), float)
    with mv.options(refine=False):
        program = jax.make_jaxpr(jax.grad(total) if gradient else total)(rows)
    assert not primitives(program.jaxpr) & {"cond", "while"}


@pytest.mark.parametrize(("n", "d", "branches"), [(150, 4, False), (150, 64, True)])
def test_only_a_table_that_would_be_slow_otherwise_branches_on_its_gaps(n, d, branches):
    program = jax.make_jaxpr(impute.fit)(jax.ShapeDtypeStruct((n, d), float))
    assert ("cond" in primitives(program.jaxpr)) == branches


def test_em_reaches_the_fixed_point_of_a_plain_implementation():
    model = impute.fit(GAPPY, weights=WEIGHTS)
    assert model.converged
    mean, covariance = np.asarray(model.mean), np.asarray(model.covariance)
    filled, spreads = map(
        np.array, zip(*(conditional(x, mean, covariance) for x in GAPPY), strict=True)
    )
    close(impute.transform(model, GAPPY), filled)
    filled, spreads = repeated(WEIGHTS, filled, spreads)
    close(mean, filled.mean(0))
    close(covariance, np.cov(filled.T, ddof=0) + spreads.mean(0))


def test_a_step_of_em_on_rows_sorted_by_their_gaps():
    rows = with_gaps(blobs(1500, 10)[0], np.random.default_rng(1).random((1500, 1)) ** 3)
    before, after = (impute.fit(rows, max_iter=steps) for steps in (1, 2))
    mean, covariance = np.asarray(before.mean), np.asarray(before.covariance)
    filled, spreads = zip(*(conditional(x, mean, covariance) for x in rows), strict=True)
    close(after.mean, np.mean(filled, 0))
    close(after.covariance, np.cov(np.transpose(filled), ddof=0) + np.mean(spreads, 0))


@pytest.mark.parametrize("refine", [True, False])
def test_the_gradient_of_filled_rows(refine):
    X = blobs(500, 12)[0]
    rows, covariance = with_gaps(X, 0.05), np.cov(X.T)
    model = impute.from_moments(mv.moments.compute(X))
    with mv.options(refine=refine):
        result = jax.jit(
            jax.grad(lambda mean: impute.transform(model.replace(mean=mean), rows).sum())
        )(model.mean)
    # Filled values are linear in the mean, so its unit vectors give the gradient exactly.
    zeros = 0 * rows
    close(result, [sum(conditional(x, e, covariance)[0].sum() for x in zeros) for e in np.eye(12)])


def test_mean_imputation():
    filled = impute.transform(impute.fit(GAPPY, method="mean"), GAPPY)
    close(filled, np.where(np.isnan(GAPPY), np.nanmean(GAPPY, 0), GAPPY))


def test_a_duplicated_column_fills_its_twin():
    X = IRIS[:, [0, 1, 2, 0]]
    rows = X.copy()
    rows[::5, 0], rows[1::5, 3], rows[2::7, 1] = np.nan, np.nan, np.nan
    model = impute.fit(rows, weights=np.ones(150))
    assert model.converged
    close(impute.transform(model, rows)[:, 0], X[:, 0], 1e-6)


def test_gaps_that_float32_cannot_tell_apart_spoil_only_their_row():
    precision = np.float32([[1, 1, 0], [1, 1 + 1e-6, 0], [0, 0, 1]])
    rows = np.float32([[np.nan, np.nan, 1], [np.nan, 2, 1]])
    filled = jax.jit(fill_gaps)(Normal(mean=np.zeros(3, np.float32), precision=precision), rows)
    np.testing.assert_array_equal(filled, np.float32([[np.nan, np.nan, 1], [-2, 2, 1]]))


def test_unfinished_em_is_reported():
    with pytest.warns(ConvergenceWarning, match="2 steps"):
        imputer = GaussianImputer(max_iter=2).fit(GAPPY, sample_weight=WEIGHTS)
    assert (imputer.n_iter_, imputer.converged_) == (2, False)


def test_wrappers_marginalise_only_when_asked():
    wrapper = QuadraticDiscriminantAnalysis().fit(IRIS, SPECIES)
    with pytest.raises(ValueError, match=r"NaN in row 0, column 0.*marginalize"):
        wrapper.predict_proba(GAPPY)
    expected = discriminant.predict_log_proba(wrapper.model_, GAPPY, missing="marginalize")
    wrapper.set_params(missing="marginalize")
    close(wrapper.predict_proba(GAPPY), special.softmax(np.asarray(expected), axis=1))
    with pytest.raises(ValueError, match="infinity in row 1"):
        wrapper.predict_proba(np.where(IRIS[1, 0] == GAPPY, np.inf, GAPPY))


def observed_log_density(x, mean, root):
    """The density of a row's observed columns on their subspace, where Σ is rootᵀ root."""
    seen = ~np.isnan(x)
    units = np.linalg.norm(root[:, seen], axis=0)
    left, values, right = np.linalg.svd(root[:, seen] / np.where(units > 0, units, 1), False)
    kept = values > 1e-9
    z = right[kept] @ ((x - mean)[seen] / np.where(units > 0, units, 1)) / values[kept]
    log_det = 2 * np.log(np.linalg.svd(left[:, kept].T @ root[:, seen])[1]).sum()
    return -(z @ z + log_det + kept.sum() * np.log(2 * np.pi)) / 2


@pytest.mark.parametrize(("dtype", "tol"), [(np.float32, 2e-3), (np.float64, 1e-7)])
@pytest.mark.parametrize(
    "last",
    [
        lambda a, b, c: [a + b, 8 * c, np.full(150, 7.0)],
        lambda a, b, c: [2 * a, 64 * a, a - b],
        lambda a, b, c: [a + np.cos(np.arange(150)) / 1000, b * c, a * c],
    ],
    ids=["sum, copy and constant", "three of a kind", "near twins"],
)
def test_densities_with_gaps_in_redundant_columns(last, dtype, tol):
    base = np.round(10 * IRIS[:, :3])
    X = np.c_[base, np.transpose(last(*base.T))].astype(dtype)
    patterns = (np.arange(63)[:, None] >> np.arange(6)) % 2 == 1  # each but all six missing
    rows = np.where(patterns, np.nan, X[:63])
    mean = X.mean(0, float)
    root = np.linalg.qr((X - mean) / np.sqrt(150), "r")
    found = mv.gaussian.logpdf(mv.gaussian.fit(X, allow_singular=True), rows, missing="marginalize")
    close(found, [observed_log_density(x, mean, root) for x in rows], tol)
