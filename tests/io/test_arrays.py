"""Other libraries' arrays and frames, in any layout."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import IRIS, SPECIES, class_parameters, close, log_posterior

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


SMALL = np.array([[1, 4], [2, np.nan], [3, 5], [5, 9]])
WITH_A_GAP = {
    "categorical": pd.DataFrame({"a": [1, 2, 3, 5], "b": pd.Categorical([4, None, 5, 9])}),
    "nullable": pd.DataFrame({"a": [1, 2, 3, 5], "b": pd.array([4, None, 5, 9], "Int8")}),
    "objects": pd.DataFrame({"a": [1, 2, 3, 5], "b": [4, pd.NA, 5, 9]}),
    "polars": pl.DataFrame({"a": [1, 2, 3, 5], "b": [4, None, 5, 9]}),
    "decimal": pl.DataFrame({"a": [1, 2, 3, 5], "b": [4, None, 5, 9]}).cast(pl.Decimal(5, 1)),
    "masked rows": list(np.ma.masked_equal([[1, 4], [2, -99], [3, 5], [5, 9]], -99)),
}


@pytest.mark.parametrize("name", WITH_A_GAP)
def test_a_gap_is_nan_everywhere(name):
    X, filled = WITH_A_GAP[name], np.nan_to_num(SMALL, nan=6)
    close(mv.impute.transform(mv.impute.fit(X, method="mean"), X), filled)
    close(stream.apply(lambda _, X: X + 0, None, [X]), SMALL)
    assert mv.moments.compute([X, X]).status.tolist() == [mv.Status.NOT_FINITE] * 2
    with pytest.raises(ValueError, match="NaN"):
        E.EmpiricalCovariance().fit(X)
    with pytest.raises(ValueError, match="NaN"):
        E.Ridge().fit(filled, X)


NOT_NUMBERS = {
    "dates": pd.Series(pd.date_range("2020", periods=4)),
    "zoned dates": pd.Series(pd.date_range("2020", periods=4, tz="UTC")),
    "durations": pd.Series(pd.to_timedelta([1, 2, None, 4], "D")),
    "strings": pd.Series(list("0101")),
    "objects": pd.Series([0, 1, "0", None]),
    "categories": pd.Series(list("0101"), dtype="category"),
    "polars dates": pl.Series([1, 2, 3, 4]).cast(pl.Date),
    "polars strings": pl.Series(list("0101")),
    "polars categories": pl.Series(list("0101"), dtype=pl.Categorical),
}


@pytest.mark.parametrize("name", NOT_NUMBERS)
def test_a_column_that_is_not_numbers_is_named(name):
    column, X = NOT_NUMBERS[name].rename("odd"), IRIS[:4, :2]
    frame = (pl if "polars" in name else pd).DataFrame({"a": X[:, 0], "odd": column})
    for call in [
        lambda: mv.regression.fit(frame, X[:, 1]),
        lambda: mv.moments.by_group(X, column, 2),
        lambda: stream.reduce(mv.moments.compute, [frame]),
        lambda: E.Ridge().fit(frame, X[:, 1]),
        lambda: E.Ridge().fit(X, column),
        lambda: E.Ridge().fit(X, X[:, 1], sample_weight=column),
    ]:
        with pytest.raises(ValueError, match=r"'odd' holds .* not numbers"):
            call()


def test_an_array_of_dates_is_refused():
    dates = np.arange(8).reshape(4, 2).astype("M8[D]")
    for fit in mv.covariance, E.OAS().fit, lambda X: stream.reduce(mv.moments.compute, X):
        with pytest.raises(ValueError, match="datetime64, not numbers"):
            fit(dates)


def test_a_frame_keeps_its_precision_and_its_truth_values():
    frame = pd.DataFrame({"a": np.float32([1, 2, 6]), "b": [True, False, True]})
    close(mv.moments.compute(frame).mean, [3, 2 / 3], 1e-7)
    assert mv.moments.compute(frame[["a"]]).mean.dtype == np.float32
    close(mv.moments.compute(frame.convert_dtypes()).mean, [3, 2 / 3], 1e-7)
