"""A derivative in a prior of zero is NaN, and spoils no other."""

import jax
import numpy as np
import pytest
from support import IRIS, SPECIES, check_derivatives, class_parameters, close

from mvjax import Status, discrete, discriminant, fisher, mixture

MEANS, COVARIANCES, _ = class_parameters(IRIS, SPECIES)
PRIORS = np.array([0.5, 0.0, 0.5])


def posterior(priors, X=IRIS, y=SPECIES, **options):
    model = discriminant.fit(X, y, 3, priors=priors, **options)
    return discriminant.predict_proba(model, IRIS[70])[2]


LOSSES = {
    "quadratic": posterior,
    "linear": lambda p: posterior(p, kind="linear"),
    "fisher": lambda p: fisher.fit(IRIS, SPECIES, 3, priors=p).eigenvalues[0],
    "discrete": lambda p: discrete.predict_proba(
        discrete.fit_bernoulli(1.0 * (IRIS > 3), SPECIES, 3, priors=p), np.ones(4)
    )[2],
    "mixture": lambda p: mixture.logpdf(mixture.from_parameters(p, MEANS, COVARIANCES), IRIS[70]),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_only_the_zero_prior_has_no_derivative(loss):
    gradient = np.asarray(jax.grad(loss)(PRIORS))
    assert np.isnan(gradient[1])
    differences = [(loss(PRIORS + h) - loss(PRIORS - h)) / 2e-6 for h in 1e-6 * np.eye(3)[::2]]
    np.testing.assert_allclose(gradient[::2], differences, 1e-6, 1e-8)


def test_a_fixed_prior_of_zero_leaves_the_derivative_in_the_rows():
    check_derivatives(lambda X: posterior(np.array([0.0, 0.5, 0.5]), X), IRIS)


def test_the_prior_of_a_class_with_no_rows_moves_nothing():
    close(jax.grad(posterior)(PRIORS, y=2 * (SPECIES > 0))[1], 0.0)


def test_priors_whose_sum_overflows_are_refused():
    model = discriminant.fit(np.float32(IRIS), SPECIES, 3, priors=np.float32([3e38, 3e38, 1]))
    assert model.status == Status.BAD_PRIORS
