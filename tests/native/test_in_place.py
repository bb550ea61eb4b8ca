"""Wrappers and streams lend NumPy's rows to the kernels, however those are aligned."""

import jax
import numpy as np
import pytest
from support import blobs, class_parameters, close, log_posterior

import mvjax as mv
from mvjax._src.io import staging
from mvjax._src.native.library import instruction_sets
from mvjax.estimators import QuadraticDiscriminantAnalysis

ROWS, Y = blobs(n=19 * 64 + 7)  # two long chunks, three short ones, and a few rows more
PARAMETERS = class_parameters(ROWS, Y)

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="the kernels were not built")


@pytest.fixture
def copied(monkeypatch):
    """The lengths of the chunks of rows that are copied, when a chunk has 64 rows."""
    lengths, fill = [], staging.Stager._fill

    def counting(self, slot, part, length):
        lengths.extend([len(part)] * (slot == 0))
        return fill(self, slot, part, length)

    monkeypatch.setattr(staging.Stager, "_fill", counting)
    monkeypatch.setattr(staging, "CHUNK_BYTES", 2**14)
    monkeypatch.setattr(staging, "chunk_rows", lambda *_: 64)
    with jax.default_device(jax.devices("cpu")[0]):
        yield lengths


def placed(offset, dtype=np.float64):
    """The rows, read-only, ``offset`` bytes past a boundary, and with NaN all around."""
    memory = np.full(ROWS.size + 64, np.nan, dtype)
    X = np.ndarray(ROWS.shape, dtype, memory, -memory.ctypes.data % 64 + offset)
    X[:], X.flags.writeable = ROWS, False
    return X


@pytest.mark.parametrize(("offset", "dtype"), [(0, "f8"), (16, "f8"), (60, "f4")])
def test_only_the_last_few_rows_are_copied(copied, offset, dtype):
    X = placed(offset, dtype)
    found = QuadraticDiscriminantAnalysis().fit(X, Y).predict_log_proba(X)
    close(found, log_posterior(ROWS, *PARAMETERS), 100 * np.finfo(dtype).eps)
    assert copied == [7, 7]


def test_a_stream_lends_them_with_its_weights(copied):
    weights = np.random.default_rng(0).random(len(Y))
    moments = mv.stream.reduce(mv.moments.compute, (placed(16), weights), weighted=True)
    close(moments.covariance(), np.cov(ROWS.T, aweights=weights, ddof=0))
    assert copied == [7]


@pytest.mark.parametrize("reason", ["xla", "column order", "own function", "missing values"])
def test_rows_are_copied_if_anything_else_reads_them(copied, reason):
    model, calls = mv.discriminant.from_parameters(*PARAMETERS[:2], priors=PARAMETERS[2]), []

    def own(model, X, **options):
        calls.append(np.asarray(X).shape)
        return mv.discriminant.predict_log_proba(model, X, **options)

    X = np.asfortranarray(ROWS) if reason == "column order" else placed(16)
    score = own if reason == "own function" else mv.discriminant.predict_log_proba
    missing = "marginalize" if reason == "missing values" else "error"
    with mv.options(kernels="xla" if reason == "xla" else "auto"):
        found = mv.stream.apply(score, model, X, missing=missing)
    close(found, log_posterior(ROWS, *PARAMETERS))
    assert sum(copied) == len(X)
    assert len(calls) == 20 * (reason == "own function")
