"""The options' checks, and what explaining a call leaves behind."""

import gc

import jax
import numpy as np
import pytest
from support import IRIS, SPECIES

import mvjax as mv


@pytest.mark.parametrize("limit", [np.nan, -1, "many", None])
def test_a_limit_that_limits_nothing_is_refused(limit):
    with pytest.raises(ValueError, match="max_entries must be"), mv.options(max_entries=limit):
        pass


def test_explaining_again_keeps_nothing_more():
    def call(X):
        return mv.discriminant.predict(mv.discriminant.fit(X, SPECIES, 3), X)

    def objects_after(calls):
        assert all(mv.explain(call, IRIS) == plans for _ in range(calls))
        gc.collect()
        return len(gc.get_objects())

    plans = mv.explain(call, IRIS)
    assert plans[-1].pass_name == "distances"
    before = objects_after(5)
    assert objects_after(50) < before + 50


def test_a_gradient_is_explained():
    gradient = jax.grad(lambda X: mv.gaussian.logpdf(mv.gaussian.fit(X), X).sum())
    assert {"class_sums", "distances"} <= {plan.pass_name for plan in mv.explain(gradient, IRIS)}
