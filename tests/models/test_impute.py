"""Imputation, against a plain implementation of EM."""

import jax
import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning
from support import IRIS, WEIGHTS, blobs, close, repeated, with_gaps

import mvjax as mv
from mvjax import estimators as E
from mvjax import impute
from mvjax._src.ops.fill_gaps import Normal, fill_gaps
from mvjax.estimators import GaussianImputer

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


@pytest.mark.filterwarnings("error")
def test_the_wrapper_fills_from_a_small_difference_of_float32_columns():
    z, e, noise = np.random.default_rng(0).standard_normal((3, 300))
    whole = np.float32(np.c_[z, z + 5e-3 * e, e + 0.5 * noise])
    rows = whole.copy()
    rows[::5, 2] = np.nan
    seen, design = ~np.isnan(rows[:, 2]), np.c_[np.ones(300), whole[:, :2]]
    expected = design @ np.linalg.lstsq(design[seen], whole[seen, 2])[0]
    close(GaussianImputer().fit_transform(rows)[~seen, 2], expected[~seen], 1e-2)


def with_a_small_difference(size):
    """Rows whose third column is the difference of the first two, over ``size``."""
    Z = np.random.default_rng(0).standard_normal((400, 5))
    return np.c_[Z[:, 0], Z[:, 0] + size * Z[:, 1], Z[:, 1:]]


@pytest.mark.parametrize("size", [1e-2, 1e-3, 1e-4])
@pytest.mark.parametrize("gaps", ["none", "in that column", "elsewhere", "anywhere"])
def test_a_column_that_float32_cannot_fill_is_named(size, gaps):
    rows = with_a_small_difference(size)
    rows = with_gaps(rows, 0.05) if gaps == "anywhere" else rows
    if gaps in ("in that column", "elsewhere"):
        rows[::7, 2 if gaps == "in that column" else 5] = np.nan
    with pytest.raises(ValueError, match=r"ill-conditioned.*\(column 2"):
        mv.check(impute.fit(np.float32(rows)))


def test_moments_a_trace_and_float64_name_such_a_column_too():
    rows = np.float32(with_a_small_difference(1e-2))
    for each in rows, np.float32(with_a_small_difference(1e-4)):
        for moments in mv.moments.compute(each), mv.stream.reduce(mv.moments.compute, each):
            assert impute.from_moments(moments).status == mv.Status.ILL_CONDITIONED
    assert jax.jit(impute.fit)(rows).status == mv.Status.ILL_CONDITIONED
    with pytest.raises(ValueError, match="ill-conditioned"):
        GaussianImputer().fit(with_a_small_difference(1e-6))


@pytest.mark.parametrize("name", ["near twins", "one-hot", "smooth", "twins and a spike"])
def test_redundancy_that_costs_no_fill_is_no_fault(name):
    rng, rows = np.random.default_rng(0), with_a_small_difference(1e-3)
    gaps = rng.random(rows.shape) < 0.05
    if name == "near twins":
        rows[:, 2] = rng.standard_normal(400)
    elif name == "twins and a spike":
        rows[:, 1], rows[:, 2] = rows[:, 0], 1e-3 * rng.standard_normal(400)
        rows[0, 2], gaps[0, :3], gaps[1:, :2] = 1, (True, False, False), False
    elif name == "one-hot":
        rows[:, :3], gaps[:, :3] = np.eye(3)[np.r_[2, np.arange(399) % 2]], gaps[:, :1]
    else:
        rows = rows[:, 2:5] @ np.vander(np.linspace(1, 2, 6), 3).T
    assert impute.fit(np.float32(np.where(gaps, np.nan, rows))).status == mv.Status.OK


def test_rows_in_tiny_units_get_a_status_and_the_wrapper_fills_them():
    tiny = np.float32(1e-20 * GAPPY)
    assert impute.fit(tiny).status == mv.Status.UNDERFLOW
    close(
        1e20 * GaussianImputer().fit_transform(tiny), GaussianImputer().fit_transform(GAPPY), 1e-4
    )


def test_twins_do_not_stop_em_early_in_other_columns():
    Z = np.random.default_rng(0).standard_normal((400, 3))
    rows = np.float32(np.c_[Z[:, 0], Z[:, 0] + Z[:, 1] / 3, Z[:, 2], Z[:, 2]])
    rows[60:, 1] = np.nan
    alone, beside = (impute.transform(impute.fit(X), X)[:, 1] for X in (rows[:, :3], rows))
    close(beside, alone, 3e-3)


def test_unfinished_em_is_reported():
    with pytest.warns(ConvergenceWarning, match="2 steps"):
        imputer = GaussianImputer(max_iter=2).fit(GAPPY, sample_weight=WEIGHTS)
    assert (imputer.n_iter_, imputer.converged_) == (2, False)


@pytest.mark.parametrize("method", ["mean", "regression"])
def test_empty_rows_and_columns_keep_their_shape(method):
    X = IRIS.copy()
    X[:, 1], X[0] = np.nan, np.nan
    filled = E.GaussianImputer(method).fit_transform(X)
    close(filled[0], np.nan_to_num(X[1:].mean(0)))
    np.testing.assert_array_equal(filled[1:], np.nan_to_num(X[1:]))
