"""Scores of rows with missing values, against their marginal normals."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy import special, stats
from support import (
    IRIS,
    SPECIES,
    blobs,
    class_parameters,
    close,
    log_posterior,
    operations,
    with_gaps,
)

import mvjax as mv
from mvjax import discriminant, impute
from mvjax.estimators import QuadraticDiscriminantAnalysis

GAPPY = with_gaps(IRIS)
GAPPY[0], GAPPY[1] = np.nan, IRIS[1]


def primitives(jaxpr):
    """The names of a program's primitives, but for branches that lowering settles by platform."""
    return {e.primitive.name for e in operations(jaxpr) if not e.params.get("branches_platforms")}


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
    em = next(e for e in operations(program.jaxpr) if e.primitive.name == "while")
    assert ("cond" in primitives(em.params["body_jaxpr"].jaxpr)) == branches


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
