"""What reaches the library's solvers."""

import jax
import jax.numpy as jnp
import numpy as np
from support import IRIS

import mvjax as mv
from mvjax import fisher, regression


def test_no_solver_is_given_nan(monkeypatch):
    """On a GPU, that can fail the whole call, and with it every other problem of a batch."""
    finite = []

    def watched(solver):
        def call(a, *args, **kwargs):
            jax.debug.callback(lambda a: finite.append(np.isfinite(a).all()), a)
            return solver(a, *args, **kwargs)

        return call

    for name in "eigh", "eigvalsh", "qr", "svd", "pinv":
        monkeypatch.setattr(jnp.linalg, name, watched(getattr(jnp.linalg, name)))
    jax.clear_caches()
    wide, twice = np.full((4, 64), np.nan), np.c_[IRIS, IRIS]
    models = (
        regression.fit(wide, np.arange(4.0)),
        fisher.fit(wide, np.arange(4) % 2, 2, ridge=1.0),
        jax.vmap(mv.gaussian.fit)(np.stack([twice, np.nan * twice])),
    )
    assert [np.ravel(model.status)[-1] for model in models] == [mv.Status.NOT_FINITE] * 3
    jax.effects_barrier()
    jax.clear_caches()
    assert len(finite) > 3
    assert all(finite)
