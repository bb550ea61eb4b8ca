"""Other libraries' arrays and frames, in any layout."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import (
    IRIS,
    SPECIES,
    class_parameters,
    close,
    log_posterior,
)

import mvjax as mv
from mvjax import estimators as E
from mvjax import stream

LDA, QDA = E.LinearDiscriminantAnalysis, E.QuadraticDiscriminantAnalysis
HALVES = slice(0, None, 2), slice(1, None, 2)


def test_labels_that_would_wrap_are_out_of_range():
    with jax.enable_x64(False):
        assert int(mv.moments.by_class(IRIS, SPECIES + 2**32, 3).status) == mv.Status.BAD_LABEL


def test_every_layout_gives_the_same_result(tmp_path):
    whole = np.round(10 * IRIS)
    np.save(tmp_path / "rows.npy", whole)
    frame = pd.DataFrame(whole, columns=list("abcd"))
    expected = np.exp(log_posterior(whole, *class_parameters(whole, SPECIES, "linear")))
    for X in [
        frame,
        frame.astype({"a": "Int64", "b": "Float64", "c": "int16"}),
        np.asfortranarray(whole),
        np.repeat(whole, 2, axis=1)[:, ::2],
        np.load(tmp_path / "rows.npy", mmap_mode="r"),
        whole.astype(">f8"),
        whole.astype(np.uint8),
        whole.tolist(),
    ]:
        close(LDA().fit(X, SPECIES).predict_proba(X), expected)
        close(mv.covariance(X), np.cov(whole.T, ddof=0))
        close(mv.stream.reduce(mv.moments.compute, (X,)).mean, whole.mean(0))
    with pytest.raises(ValueError, match="same order"):
        LDA().fit(frame, SPECIES).predict(frame[list("bacd")])
    with pytest.raises(ValueError, match=r"NaN.*column c"):
        LDA().fit(frame.astype("Float64").mask(frame == 69).fillna({"a": 69}), SPECIES)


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


def test_bfloat16_and_dlpack():
    narrow = IRIS.astype(jnp.bfloat16)
    expected = E.GaussianNB().fit(narrow.astype(np.float32), SPECIES)
    for X in narrow, Tensor(jnp.asarray(narrow)), Capsule(narrow.astype(np.float32)):
        found = E.GaussianNB().fit(X, Capsule(SPECIES))
        close(found.predict_proba(X), expected.predict_proba(narrow.astype(np.float32)), 0)
    close(mv.moments.compute(Capsule(IRIS)).mean, IRIS.mean(0))
