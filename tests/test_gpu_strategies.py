"""The code that is chosen for a GPU, run on whatever device is present."""

import jax
import pytest
from support import blobs, class_parameters, close, log_posterior

import mvjax as mv
from mvjax._kernels import blocks


@pytest.fixture(autouse=True)
def _as_a_gpu(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, default, **_: default(*args))
    monkeypatch.setattr(blocks, "GPU_ENTRIES", 2**19)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize("kind", ["quadratic", "linear", "naive_bayes"])
def test_fit_and_score(kind):
    X, y = blobs(20_011, 40, 5)
    model = mv.discriminant.fit(X, y, 5, kind=kind)
    close(
        mv.discriminant.predict_log_proba(model, X), log_posterior(X, *class_parameters(X, y, kind))
    )
