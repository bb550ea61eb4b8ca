import jax
import numpy as np
import pytest
from scipy import linalg
from support import IRIS, SPECIES, blobs, check_derivatives, class_parameters, close

from mvjax import estimators as E
from mvjax import fisher

MEANS, COVARIANCES, _ = class_parameters(IRIS, SPECIES, "linear")
WITHIN, BETWEEN = 150 * COVARIANCES[0], 150 * np.cov(MEANS.T, ddof=0)
LDA, QDA = E.LinearDiscriminantAnalysis, E.QuadraticDiscriminantAnalysis


@pytest.mark.quick
def test_scatter_matrices():
    between, within = fisher.scatter_matrices(IRIS, SPECIES, 3)
    close(between, BETWEEN)
    close(within, WITHIN)


@pytest.mark.quick
@pytest.mark.parametrize("ddof", [0, 1])
def test_generalised_eigenproblem(ddof):
    values, vectors = linalg.eigh(BETWEEN, WITHIN)
    values, vectors = values[:1:-1], vectors[:, :1:-1] * np.sqrt(150 - 3 * ddof)
    loadings = vectors * np.sqrt(np.diag(WITHIN))[:, None]
    vectors *= np.sign(loadings[np.abs(loadings).argmax(0), [0, 1]])
    model = fisher.fit(IRIS, SPECIES, 3, ddof=ddof)
    close(model.eigenvalues, values)
    close(model.directions, vectors)
    close(model.explained_variance_ratio, values / values.sum())
    close(fisher.transform(model, IRIS), (IRIS - IRIS.mean(0)) @ vectors)
    close(fisher.criterion(model.directions, BETWEEN, WITHIN), values.prod())
    close(fisher.criterion(model.directions[:, 0], BETWEEN, WITHIN), values[0])


@pytest.mark.quick
def test_two_classes_give_the_whitened_difference_of_means():
    y = np.minimum(SPECIES, 1)
    means, S, _ = class_parameters(IRIS, y, "linear")
    ratio = np.asarray(fisher.fit(IRIS, y, 2).directions)[:, 0] / np.linalg.solve(
        S[0], means[0] - means[1]
    )
    close(ratio, np.full(4, ratio[0]))


@pytest.mark.quick
def test_too_many_components():
    with pytest.raises(ValueError, match="from 1 to 2"):
        fisher.fit(IRIS, SPECIES, 3, n_components=3)


def test_more_features_than_rows():
    X, y = blobs(12, 30, 4)
    ratios = LDA(solver="eigen", shrinkage=0.5).fit(X, y).explained_variance_ratio_
    close(fisher.fit(X, y, 4, shrinkage=0.5, target="spherical").explained_variance_ratio, ratios)
    assert ratios.shape == (3,)
    assert (ratios > 0).all()
    close(ratios.sum(), 1.0)


def test_gradient_of_fisher_directions_with_more_features_than_classes():
    X, y = blobs(60, 12, 3)
    check_derivatives(lambda X: fisher.fit(X, y, 5, n_components=2).directions, X)


@pytest.mark.parametrize(("present", "k", "d"), [(2, 3, 4), (3, 5, 12), (3, 5, 4), (3, 3, 12)])
def test_second_derivatives_of_the_directions_whether_or_not_a_class_is_absent(present, k, d):
    def loss(X):
        model = fisher.fit(X, y, k)
        return (model.directions**3).sum() + model.explained_variance_ratio[0]

    X, y = blobs(60, d, present)
    check_derivatives(jax.grad(loss), X)
