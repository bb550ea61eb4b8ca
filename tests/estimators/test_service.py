"""The wrappers as a service uses them: rankings, explanations, and no pause to compile."""

import contextlib
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import stats
from support import IRIS, SPECIES, class_parameters, close

from mvjax import estimators as E
from mvjax._src.io import staging

NAMES = np.array(["setosa", "versicolor", "virginica"])
FRAME = pd.DataFrame(IRIS, np.arange(150)[::-1] + 1000, list("abcd"))
LABELS = NAMES[SPECIES]


@pytest.fixture(scope="module")
def quadratic():
    return E.QuadraticDiscriminantAnalysis().fit(FRAME, LABELS)


@pytest.mark.parametrize(
    "classifier",
    [E.GaussianNB(), E.NearestCentroid(), E.BernoulliNB(binarize=3), E.CategoricalNB()],
)
def test_top_k_ranks_the_posteriors(classifier):
    rows = FRAME // 1
    log_proba = classifier.fit(rows, LABELS).predict_log_proba(rows)
    labels, found = classifier.top_k(rows, 2)
    close(found, np.sort(log_proba)[:, :0:-1])
    close(found, np.take_along_axis(log_proba, np.searchsorted(NAMES, labels), 1))
    assert labels.dtype == NAMES.dtype


def test_a_class_with_no_rows_is_never_named():
    classifier = E.GaussianNB().partial_fit(IRIS[:100], LABELS[:100], classes=NAMES)
    labels, log_proba = classifier.top_k(IRIS[:1], 3)
    assert labels.tolist() == [["setosa", "versicolor", None]]
    assert log_proba[0, 2] == -np.inf
    with pytest.raises(ValueError, match="'virginica', which has no rows"):
        classifier.evidence(IRIS, "setosa", "virginica")


def test_distances_and_explanations_match_scipy(quadratic):
    means, covariances, _ = class_parameters(IRIS, SPECIES)

    def on(columns):
        normals = [
            stats.multivariate_normal(m[columns], S[np.ix_(columns, columns)])
            for m, S in zip(means, covariances, strict=True)
        ]
        densities = np.stack([g.logpdf(IRIS[:, columns]) for g in normals])
        return densities, 2 * (np.array([[g.logpdf(g.mean)] for g in normals]) - densities)

    (densities, distances), each = on([0, 1, 2, 3]), np.arange(150)
    without = [on(np.delete(np.arange(4), j)) for j in range(4)]
    label, distance_sq = quadratic.nearest(FRAME)
    assert label.tolist() == NAMES[distances.argmin(0)].tolist()
    close(distance_sq, distances.min(0))
    falls = np.stack([distances - rest for _, rest in without], 2)
    close(quadratic.contributions(FRAME), falls[distances.argmin(0), each])
    falls = np.stack([densities - rest for rest, _ in without], 2)
    found = quadratic.evidence(FRAME, pd.Series(LABELS, dtype="category"), "virginica")
    close(found, falls[SPECIES, each] - falls[2])
    assert found.index.equals(FRAME.index)
    assert found.columns.equals(FRAME.columns)


@pytest.mark.parametrize("library", [pl.DataFrame, pa.table])
def test_a_frame_comes_back_in_its_own_library(quadratic, library):
    frame = library({name: FRAME[name].to_numpy() for name in FRAME})
    found = quadratic.contributions(frame)
    assert type(found) is type(frame)
    close(np.column_stack([found[name] for name in FRAME]), quadratic.contributions(FRAME))


def test_rows_on_a_device_give_what_host_rows_give():
    classifier, rows = E.GaussianNB().fit(IRIS, SPECIES + 10), IRIS[::10][:4]
    for call in lambda X: classifier.top_k(X, 2), classifier.nearest:
        for found, expected in zip(call(jax.device_put(rows)), call(rows), strict=True):
            assert isinstance(found, jax.Array)
            close(found, expected)


def test_a_broken_constant_column_is_named_and_raises_nothing():
    rows = np.column_stack([IRIS, np.zeros(150)])
    classifier = E.LinearDiscriminantAnalysis().fit(rows, LABELS)
    found = classifier.contributions(rows[:1] + np.eye(5)[4])
    np.testing.assert_array_equal(found, [[np.nan] * 4 + [np.inf]])


@pytest.mark.parametrize(
    "call",
    [("top_k", 2), ("nearest",), ("contributions",), ("evidence", "setosa", "virginica")],
    ids=lambda call: call[0],
)
def test_bad_rows_and_columns_raise_as_in_predict(quadratic, call):
    method, gappy = getattr(quadratic, call[0]), FRAME.copy()
    gappy.iloc[3, 1] = np.nan
    with pytest.raises(ValueError, match="NaN in row 3, column b"):
        method(gappy, *call[1:])
    with pytest.raises(ValueError, match="feature names should match"):
        method(FRAME[list("dcba")], *call[1:])
    with pytest.raises(ValueError, match="0 sample"):
        method(FRAME[:0], *call[1:])
    with pytest.raises(ValueError, match="not fitted"):
        getattr(E.GaussianNB(), call[0])(FRAME, *call[1:])


def test_bad_arguments_are_named(quadratic):
    with pytest.raises(ValueError, match="b holds the label 0, which is not in classes_"):
        quadratic.evidence(FRAME, "setosa", 0)
    with pytest.raises(ValueError, match="a must be one label, or one for each of 150 rows"):
        quadratic.evidence(FRAME, NAMES, "setosa")
    with pytest.raises(ValueError, match="k must be a whole number from 1 to 3"):
        quadratic.top_k(FRAME, 4)
    with pytest.raises(ValueError, match="must be one of 'predict'"):
        quadratic.warm_up(4, "fit")


@contextlib.contextmanager
def nothing_compiles():
    compiled = []

    def record(event, duration, **details):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    assert compiled == []


def test_the_count_of_compilations_sees_one():
    with pytest.raises(AssertionError), nothing_compiles():
        jax.jit(lambda x: x + 1)(1.0)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(
    "classifier", [E.LinearDiscriminantAnalysis(), E.BernoulliNB(alpha=0, binarize=2)]
)
def test_after_warm_up_no_batch_compiles(classifier):
    jax.clear_caches()
    classifier.fit(FRAME.astype(np.float32), SPECIES + 10)
    stored = pickle.dumps(classifier)
    classifier.warm_up(20)
    assert pickle.dumps(classifier) == stored
    arguments = {"top_k": [(1,), (2,), (3,)], "evidence": [(10, 11)]}
    with nothing_compiles():
        for n in range(1, 21):
            rows = IRIS[:n] + np.array([0, 1, 0, 0])
            single = rows.astype(np.float32)
            batches = rows, single, np.asfortranarray(rows), rows.astype(int), FRAME[:n] + 0.5
            for batch in *batches, rows.tolist(), jax.device_put(single):
                for name in classifier._scoring_methods():
                    for given in arguments.get(name, [()]):
                        getattr(classifier, name)(batch, *given)
    log_proba = classifier.predict_log_proba(FRAME[:7])
    close(classifier.top_k(FRAME[:7], 2).log_proba, np.sort(log_proba)[:, :0:-1])


def test_warm_up_covers_batches_of_several_chunks_at_any_alignment(monkeypatch):
    monkeypatch.setattr(staging, "CHUNK_BYTES", 2**10)  # 64 rows
    classifier, rows = E.GaussianNB().fit(IRIS, SPECIES), np.tile(IRIS, (8, 1))
    expected = np.tile(classifier.predict(IRIS), 8)
    classifier.warm_up(1200, "predict", ("top_k", 3))
    with nothing_compiles():
        for start, stop in (0, 1200), (1, 600), (2, 67), (3, 140):
            assert (classifier.predict(rows[start:stop]) == expected[start:stop]).all()
            assert (classifier.top_k(rows[start:stop], 3)[0][:, 0] == expected[start:stop]).all()
