import functools
import tracemalloc

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import IRIS, SPECIES, WEIGHTS, blobs, close

import mvjax as mv
from mvjax import stream
from mvjax.estimators import GaussianNB

HALVES = slice(0, None, 2), slice(1, None, 2)


def test_a_memory_map_in_and_out_in_bounded_memory(tmp_path):
    X = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", np.float32, (600_001, 64))
    X[:] = np.random.default_rng(0).standard_normal(X.shape, np.float32)
    y = (X[:, 0] > 0).astype(np.int8)
    out = np.lib.format.open_memmap(tmp_path / "labels.npy", "w+", np.int32, (len(X),))
    tracemalloc.start()
    wrapper = GaussianNB().fit(X, y)
    result = stream.apply(mv.discriminant.predict, wrapper.model_, X, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 3
    assert result is out
    close(wrapper.var_[1], X[y == 1].var(0, dtype=float), 1e-6)
    assert np.mean(out == y) > 0.99


def test_a_source_may_reuse_its_buffer_and_skip_a_turn(capsys):
    def batches():
        buffer = np.empty((70, 4))
        for part in np.split(np.arange(150), [70, 70, 71, 130]):
            buffer[: len(part)] = IRIS[part]
            yield buffer[: len(part)], SPECIES[part], WEIGHTS[part]

    result = stream.reduce(
        mv.moments.by_class, batches(), weighted=True, n_classes=3, progress=True
    )
    close(result.covariance()[2], np.cov(IRIS[100:].T, fweights=WEIGHTS[100:], ddof=0))
    assert "150row" in capsys.readouterr().err
    g = mv.gaussian.fit(IRIS)
    close(
        stream.apply(mv.gaussian.logpdf, g, (b[0] for b in batches())), mv.gaussian.logpdf(g, IRIS)
    )


@pytest.mark.quick
def test_errors():
    g, X = mv.gaussian.fit(IRIS), blobs()[0]
    with pytest.raises(ValueError, match="no rows"):
        stream.reduce(mv.moments.compute, [])
    with pytest.raises(ValueError, match="one length"):
        stream.reduce(mv.moments.by_class, (X, SPECIES[1:]), n_classes=3)
    for source in X, [X]:
        for length in 149, 151:
            with pytest.raises(ValueError, match=f"out has {length} rows"):
                stream.apply(mv.gaussian.logpdf, g, source, out=np.empty(length))
    with pytest.raises(TypeError, match="must return moments"):
        stream.reduce(mv.gaussian.fit, X)
    with pytest.raises(TypeError, match="weighted=True"):
        stream.reduce(mv.moments.compute, X, weights=WEIGHTS)


def test_out_may_be_narrow_only_if_nothing_is_lost():
    model, X = mv.discriminant.fit(IRIS, SPECIES, 3), IRIS.copy()
    labels = stream.apply(mv.discriminant.predict, model, X, out=np.empty(150, np.uint8))
    np.testing.assert_array_equal(labels, mv.discriminant.predict(model, X))
    X[0] = np.nan
    with pytest.raises(ValueError, match="uint8, which cannot hold"):
        stream.apply(mv.discriminant.predict, model, X, out=labels)
    with pytest.raises(ValueError, match="int32, which cannot hold"):
        stream.apply(mv.discriminant.predict_proba, model, X, out=np.empty((150, 3), np.int32))


def test_a_result_of_several_arrays_comes_whole():
    model = mv.discriminant.fit(IRIS, SPECIES, 3)
    expected, out = mv.discriminant.nearest(model, IRIS), (np.empty(150, int), np.empty(150))
    for source, given in (IRIS, None), (np.split(IRIS, [2]), None), (IRIS, out):
        label, distance = result = stream.apply(mv.discriminant.nearest, model, source, out=given)
        np.testing.assert_array_equal(label, expected.label)
        close(distance, expected.distance_sq)
        assert result is out or type(result) is type(expected)
    with pytest.raises(ValueError, match="out holds 1 arrays"):
        stream.apply(mv.discriminant.nearest, model, IRIS, out=out[1])
    with pytest.raises(ValueError, match="a line for each"):
        stream.apply(lambda model, X: X.sum(0), model, IRIS)


@pytest.mark.rounding
def test_streamed_float32_correlations_at_a_large_offset():
    rng = np.random.default_rng(0)
    X = (rng.standard_normal((2**20, 4)) @ np.tri(4).T / np.sqrt([1, 2, 3, 4]) + 1000).astype(
        np.float32
    )
    close(mv.stream.reduce(mv.moments.compute, [X] * 48).correlation(), np.corrcoef(X.T), 1e-6)


@pytest.mark.parametrize("library", [pd, pl])
def test_a_stream_of_frames_keeps_its_columns(library):
    frame = library.DataFrame(dict(zip("abcd", IRIS.T, strict=True)))
    close(stream.reduce(mv.moments.compute, [frame, frame]).mean, IRIS.mean(0))
    with pytest.raises(ValueError, match="Column 1 is 'c' in batch 1, but 'b' in batch 0"):
        stream.reduce(mv.moments.compute, [frame, frame[list("acbd")]])
    with pytest.raises(ValueError, match="Column 3 is missing in batch 1, but 'd' in batch 0"):
        stream.apply(lambda _, X: X, None, [frame, frame[list("abc")]])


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


def test_windows_are_refused_however_they_are_wrapped():
    def latest(X, weights):
        return jax.tree.map(lambda a: a[-1], mv.moments.running(X, decay=0.9, weights=weights))

    for call in [
        lambda: stream.reduce(mv.moments.rolling, IRIS, window=10),
        lambda: stream.reduce(mv.moments.running, [IRIS, IRIS]),
        lambda: stream.reduce(latest, [IRIS, IRIS]),
        lambda: stream.apply(lambda _, X: mv.moments.running(X).mean, None, [IRIS, IRIS]),
    ]:
        with pytest.raises(ValueError, match="cannot be streamed"):
            call()
    windows = (mv.moments.rolling(X, 10).mean for X in (IRIS, IRIS))  # a source may use them
    assert stream.reduce(mv.moments.compute, windows).count == 282


def test_groups_and_weights_are_cut_up_with_the_rows():
    normals = jax.vmap(mv.gaussian.from_moments)(mv.moments.by_group(IRIS, SPECIES, 3))
    score = functools.partial(mv.per_group, mv.gaussian.logpdf)
    expected = np.asarray(jax.vmap(mv.gaussian.logpdf, (0, None))(normals, IRIS))
    parts, labels = np.split(IRIS, [70]), np.split(SPECIES, [70])
    for source, options in [
        ((IRIS, SPECIES), {}),
        (zip(parts, labels, strict=True), {}),
        (parts, {"groups": SPECIES}),
    ]:
        close(stream.apply(score, normals, source, **options), expected[SPECIES, np.arange(150)])
    with pytest.raises(TypeError, match="also needs groups"):
        stream.apply(score, normals, IRIS)
    for groups in SPECIES[1:], np.r_[SPECIES, 0]:
        with pytest.raises(ValueError, match="groups"):
            stream.apply(score, normals, parts, groups=groups)
    model = mv.regression.fit(IRIS, SPECIES, weights=WEIGHTS)
    close(stream.apply(mv.regression.leverage, model, parts, weights=WEIGHTS).sum(), 5.0)
