"""How rows get from the host to the device."""

import contextlib

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from support import IRIS, SPECIES, WEIGHTS, close

import mvjax as mv
from mvjax import estimators as E
from mvjax._src.core.buffers import Scratch
from mvjax._src.core.compiled import staged
from mvjax._src.io import staging


@contextlib.contextmanager
def compilations():
    seen = []

    def note(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)


def test_staged_chunks_are_neither_copied_nor_waited_for():
    ((_, X),) = staging.Stager().map(lambda X, _: X, [IRIS, None], mask=False, traceable=False)
    assert type(X.base) is Scratch
    assert X.ctypes.data % 64 == 0
    assert staged()(lambda x: x is X)(X)


def test_many_lengths_of_jax_rows_compile_little(monkeypatch):
    monkeypatch.setattr(staging, "_compiled_lengths", set(range(-7, 0)))
    X = np.tile(IRIS, (2, 1))
    classifier = E.LinearDiscriminantAnalysis().fit(IRIS, SPECIES + 5)
    line = E.LinearRegression().fit(IRIS, WEIGHTS)

    def results(X):
        bounds = line.interval(X, kind="prediction", weights=np.arange(1.0, len(X) + 1))
        return classifier.predict(X), classifier.decision_function(X), *bounds

    expected = results(X[:256])
    weighted = mv.regression.interval(
        line.model_, X[:256], kind="prediction", weights=np.arange(1.0, 257)
    )
    close(expected[2:], weighted)
    with compilations() as seen:
        for n in range(65, 256):
            for found, whole in zip(results(jax.device_put(X[:n])), expected, strict=True):
                assert isinstance(found, jax.Array)
                close(found, whole[:n])
    assert 0 < len(seen) < 25
    mesh = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))
    by_rows = NamedSharding(mesh, PartitionSpec("rows"))
    assert classifier.predict(jax.device_put(X[:200], by_rows)).sharding == by_rows
    assert staging.stays_on_device(jax.device_put(np.zeros((300_004, 4)), by_rows))
