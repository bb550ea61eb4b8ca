"""How arrays get in: refilled buffers, other libraries' arrays, extreme values and many sizes."""

import contextlib
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support import IRIS, SPECIES, WEIGHTS, close

import mvjax as mv
from mvjax import Status, stream
from mvjax import estimators as E
from mvjax._core.compiled import Scratch, staged
from mvjax._rows import staging

HALVES = slice(0, None, 2), slice(1, None, 2)


class Capsule:
    """An array that offers DLPack and nothing else."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class Tensor(Capsule):
    """Like PyTorch's: its type is not NumPy's, and it converts unless it is bfloat16."""

    dtype = "tensor.float"

    def __array__(self, dtype=None, copy=None):
        if self._array.dtype == jnp.bfloat16:
            raise TypeError("Got unsupported ScalarType BFloat16")
        return np.asarray(self._array, dtype)


def aligned(*shape):
    raw = np.zeros(8 * np.prod(shape) + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][: len(raw) - 64].view(float).reshape(shape)


@contextlib.contextmanager
def compilations():
    seen = []

    def note(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.mark.parametrize("n", [150, 50_000])
def test_a_refilled_buffer_leaves_earlier_results_alone(n):
    buffer, means = aligned(n, 4), []
    for value in range(8):
        buffer[:] = value
        means.append(mv.moments.compute(buffer).mean)
    buffer[:] = -1
    close(np.array(means)[:, 0], np.arange(8.0))


@pytest.mark.parametrize("n", [8, 50_000])
def test_no_result_shares_an_arguments_memory(n):
    buffer, keep = aligned(n), staged()(lambda x, scale: (jax.device_put(x), x, scale * x))
    results = [*keep(buffer, 1.0), jax.vmap(lambda s: keep(buffer, s)[2])(jnp.ones(2))]
    buffer[:] = 1
    assert not any(np.asarray(result).any() for result in results)


def test_a_mixture_step_sees_its_own_rows():
    buffer, rows = aligned(15_000, 4), np.tile(IRIS, (100, 1))
    model = mv.mixture.from_parameters(np.ones(2) / 2, IRIS[:2], np.stack([np.eye(4)] * 2))
    expected = jax.device_get(mv.mixture.step(model, rows)[1])
    buffer[:] = rows
    found = mv.mixture.step(model, buffer)[1]
    buffer[:] = 0
    close(found, expected)


def test_refilled_weights_beside_jax_rows():
    def batches(weights, X):
        for value in range(1, 9):
            weights[:] = value
            yield X, weights

    source = batches(aligned(150), jnp.asarray(IRIS))
    assert stream.reduce(jax.jit(mv.moments.compute), source, weighted=True).weight == 150 * 36


def test_staged_chunks_are_neither_copied_nor_waited_for():
    (chunk,) = staging.Stager().chunks([IRIS], None, mask=False)
    assert type(chunk.arrays[0].base) is Scratch
    assert chunk.arrays[0].ctypes.data % 64 == 0
    assert staged()(lambda x: x is chunk.arrays[0])(chunk.arrays[0])


@pytest.mark.parametrize("library", [pd, pl])
def test_a_stream_of_frames_keeps_its_columns(library):
    frame = library.DataFrame(dict(zip("abcd", IRIS.T, strict=True)))
    close(stream.reduce(mv.moments.compute, [frame, frame]).mean, IRIS.mean(0))
    with pytest.raises(ValueError, match="Column 1 is 'c' in batch 1, but was 'b'"):
        stream.reduce(mv.moments.compute, [frame, frame[list("acbd")]])
    with pytest.raises(ValueError, match="Column 3 is missing in batch 1, but was 'd'"):
        stream.apply(lambda _, X: X, None, [frame, frame[list("abc")]])


@pytest.mark.parametrize(
    ("rows", "labels"),
    [(np.array, np.array), (Tensor, Tensor), (Capsule, Capsule), (pl.DataFrame, pl.Series)],
)
def test_a_loaders_batches(rows, labels):
    loader = [[rows(IRIS[half].copy()), labels(SPECIES[half].copy())] for half in HALVES]
    for source in loader, (rows(IRIS), labels(SPECIES)):
        moments = stream.reduce(mv.moments.by_class, source, n_classes=3)
        close(moments.mean, IRIS.reshape(3, 50, 4).mean(1))
    close(stream.apply(lambda _, X: X + 0, None, loader), np.r_[IRIS[::2], IRIS[1::2]])


def test_lists_of_rows_are_still_rows():
    for source in [list(IRIS)], [IRIS.tolist()], [IRIS[half] for half in HALVES]:
        close(stream.reduce(mv.moments.compute, source).mean, IRIS.mean(0))
    with pytest.raises(ValueError, match="as a tuple"):
        stream.reduce(mv.moments.compute, [IRIS, SPECIES])


def test_a_stream_with_axes_of_problems():
    X, w = IRIS.reshape(3, 50, 4), WEIGHTS.reshape(3, 50)
    close(stream.reduce(mv.moments.compute, [X[:, half] for half in HALVES]).mean, X.mean(1))
    source = [(X[:, half], w[:, half]) for half in HALVES]
    found = stream.reduce(mv.moments.compute, source, weighted=True).covariance()
    close(found, [np.cov(x.T, fweights=v, ddof=0) for x, v in zip(X, w, strict=True)])


def test_bfloat16_and_dlpack():
    narrow = IRIS.astype(jnp.bfloat16)
    expected = E.GaussianNB().fit(narrow.astype(np.float32), SPECIES)
    for X in narrow, Tensor(jnp.asarray(narrow)), Capsule(narrow.astype(np.float32)):
        found = E.GaussianNB().fit(X, Capsule(SPECIES))
        close(found.predict_proba(X), expected.predict_proba(narrow.astype(np.float32)), 0)
    close(mv.moments.compute(Capsule(IRIS)).mean, IRIS.mean(0))


def test_timestamps_that_float32_cannot_tell_apart():
    def rows(step, dtype=np.int32):
        return np.c_[np.arange(61), 1_700_000_001 + step * np.arange(61)].astype(dtype)

    with jax.enable_x64(False):
        for X in rows(1), rows(1, np.int64), jnp.asarray(rows(1)):
            for moments in mv.moments.compute(X), stream.reduce(mv.moments.compute, X):
                with pytest.raises(ValueError, match=r"timestamps.*column 1"):
                    mv.check(moments)
        assert mv.moments.compute(rows(0)).variance()[1] == 0
        close(mv.moments.compute(rows(86_400)).variance(), rows(86_400).var(0), 1e-4)


def test_extreme_weights():
    X, ones = IRIS.astype(np.float32), np.ones(150, np.float32)
    small, large, *fair = (
        mv.moments.compute(X, weights=ones * size) for size in (1e-36, 1e35, 1e-22, 1e28)
    )
    assert small.status == small.merge(small).status == Status.SMALL_WEIGHTS
    assert large.status == small.merge(large).status == Status.LARGE_WEIGHTS
    for moments in *fair, small.merge(fair[1]):
        close(moments.covariance(), np.cov(IRIS.T, ddof=0), 1e-5)


def test_many_lengths_of_jax_rows_compile_little(monkeypatch):
    monkeypatch.setattr(staging, "_compiled_lengths", set(range(-7, 0)))
    X = np.tile(IRIS, (2, 1))
    classifier = E.LinearDiscriminantAnalysis().fit(IRIS, SPECIES + 5)
    line = E.LinearRegression().fit(IRIS, WEIGHTS)

    def results(X):
        bounds = line.interval(X, kind="prediction", weights=np.arange(1.0, len(X) + 1))
        return classifier.predict(X), classifier.decision_function(X), *bounds

    expected = results(X[:256])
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


@pytest.mark.parametrize(
    "job",
    [
        lambda X: mv.discriminant.predict(mv.discriminant.fit(X, SPECIES, 3), X),
        lambda X: mv.stream.reduce(mv.moments.by_class, [(X, SPECIES)] * 3, n_classes=3),
        lambda X: mv.estimators.QuadraticDiscriminantAnalysis().fit(X, SPECIES).predict(X),
    ],
    ids=["functions", "stream", "wrapper"],
)
def test_arrays_are_freed_without_the_cycle_collector(job):
    job(jnp.asarray(IRIS))  # tracing makes cycles of its own
    gc.collect()
    gc.disable()
    try:
        before = len(jax.live_arrays())
        job(jnp.asarray(IRIS))
        assert len(jax.live_arrays()) <= before
    finally:
        gc.enable()
