"""What every wrapper shares: validation, precision, chunked calls, and all-or-nothing fits."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NoReturn, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from mvjax import stream
from mvjax._src.core import checks
from mvjax._src.core.arguments import as_jit_argument
from mvjax._src.core.buffers import on_host
from mvjax._src.core.checks import Policy
from mvjax._src.core.compiled import unguarded
from mvjax._src.core.feature_names import agreed_names, named
from mvjax._src.core.records import Names, Record, as_names
from mvjax._src.core.status import Status, check
from mvjax._src.io import staging
from mvjax._src.io.arrays import column_names, in_standard_types, native_frame
from mvjax._src.io.host_types import NumbersLike, NumpyOrJax, RowsLike
from mvjax._src.io.staging import HostBatch
from mvjax._src.moments.rows import summarise, summarise_after
from mvjax.estimators._failed_rows import FailureTest
from mvjax.estimators._warnings import status_of
from mvjax.moments import Moments

Method = TypeVar("Method", bound=Callable[..., object])

ScoreFunction = Callable[..., PyTree]
"""``score(model, X, **options)``, which gives one array or several, with a line for each row."""


Folds = int | BaseCrossValidator | Iterable[tuple[np.ndarray, np.ndarray]] | None
"""scikit-learn's ``cv``: a number of folds, a splitter, or (train, test) pairs of row numbers."""

WARM_ROWS: weakref.WeakKeyDictionary["Estimator", int] = weakref.WeakKeyDictionary()
"""The batch size that each wrapper was warmed up for. Like compiled code, it is never saved."""

MENDED_BY_MORE_ROWS = {
    Status.TOO_FEW_ROWS,
    Status.SINGULAR,
    Status.SINGULAR_CLASS,
    Status.ZERO_VARIANCE,
    Status.ILL_CONDITIONED,
}

MENDED_BY_FLOAT64 = {Status.UNDERFLOW, Status.ILL_CONDITIONED}

# What a new fit must not inherit. It overwrites its other results, and a subclass's own stay.
FITTED_STATE = {
    "model_",
    "moments_",
    "counts_",
    "classes_",
    "n_features_in_",
    "feature_names_in_",
    "loo_error_",
    "_double_",
    "_singular_",
    "_target_names_",
    "_wide_scatter_",
}


def atomic(method: Method) -> Method:
    """Run a fitting method on a draft, which replaces the estimator's state only if it succeeds."""

    @functools.wraps(method)
    def fit(self: "Estimator", *args: object, **kwargs: object) -> "Estimator":
        def attempt(**state: object) -> dict[str, object]:
            draft, stale = copy.copy(self), () if method.__name__ == "partial_fit" else FITTED_STATE
            draft.__dict__ = {
                name: v for name, v in vars(self).items() if name not in stale
            } | state
            other_names = draft._check_other_names(args[0] if args else kwargs.get("X"))
            draft._name_records(None)  # as in the functions, no compiled code sees the names
            method(draft, *args, **kwargs)
            draft._name_records(draft._feature_names() or other_names)
            return draft.__dict__

        try:
            self.__dict__ = attempt()
        except ValueError as error:
            if getattr(error, "status", None) not in MENDED_BY_FLOAT64:
                raise
            self.__dict__ = attempt(_double_=True)
        return self

    return cast(Method, fit)


# Any: each getter takes its own subclass, and its result may be an array, a list or a record.
def attribute(getter: Callable[[Any], object]) -> Any:
    """A fitted attribute, worked out from the model when it is read, as read-only NumPy."""

    def read_only(value: NumbersLike) -> np.ndarray | np.generic:
        array = np.array(jax.block_until_ready(value))
        array.flags.writeable = False  # a write would change nothing but this copy
        return array[()]

    @functools.wraps(getter)
    def read(self: "Estimator") -> object:
        check_is_fitted(self)
        with self._precision_scope():
            return jax.tree.map(read_only, named(getter(self), self._feature_names()))

    return property(read)


def is_double(array: NumpyOrJax) -> bool:
    """Whether ``array`` is computed in float64. As in scikit-learn, NumPy's integers are."""
    if isinstance(array, jax.Array):
        return array.dtype.itemsize == 8
    return array.dtype.kind != "f" or array.dtype.itemsize >= 8


def raise_unsupported(name: str, value: object, reason: str) -> NoReturn:
    """Raise for an argument that cannot be honoured."""
    raise ValueError(f"{name}={value!r} is not supported: {reason}.")


class Estimator(BaseEstimator):
    """The base of every wrapper. It validates input, and holds an mvjax model as ``model_``."""

    model_: Any  # each subclass holds its own type of record
    _double_: bool  # whether the model is float64
    _accepts_nan = False
    _auto_request_sample_weight = True  # all that AutoRequestMixin holds, which 1.8 and 1.9 lack

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def _feature_names(self) -> Names | None:
        """The names of the columns that were fitted, as records hold them."""
        if (names := vars(self).get("feature_names_in_")) is not None:
            return as_names(names)
        return getattr(vars(self).get("model_"), "feature_names", None)

    def _check_other_names(self, X: object) -> Names | None:
        """The columns of ``X`` and of the model, which must agree, unless strings name them.

        scikit-learn checks strings, and no other names.
        """
        given = column_names(X) or ()
        of_X = () if all(isinstance(name, str) for name in given) else as_names(given)
        of_fit = None if "feature_names_in_" in vars(self) else self._feature_names()
        return agreed_names({"the fit": of_fit or (), "X": of_X}) or None

    def _name_records(self, names: Names | None) -> None:
        """Give ``model_``, and every other record that the wrapper holds, these column names."""
        records = {name: v for name, v in vars(self).items() if isinstance(v, Record)}
        self.__dict__.update({name: named(record, names) for name, record in records.items()})

    def _validate_rows(self, X: RowsLike, *, reset: bool) -> NumpyOrJax:
        """Check shape and names, with no copy. The pass itself finds values that are not finite."""
        unnamed = not reset and "feature_names_in_" not in vars(self)
        if type(X) is np.ndarray and unnamed and self._is_ready_to_score(X):
            return X  # the full check would outlast scoring one row
        if column_names(X) is not None:
            validate_data(self, native_frame(X), reset=reset, skip_check_array=True)
            self._check_other_names(X)
            return check_array(in_standard_types(X), ensure_all_finite=False, estimator=self)
        X = X if getattr(X, "ndim", None) == 1 else in_standard_types(X)  # refused below, by type
        if reset:
            checks.not_images(getattr(X, "shape", ()))
        if isinstance(X, jax.Array):
            return validate_data(self, checks.rows(X), reset=reset, skip_check_array=True)
        array = validate_data(self, X, reset=reset, ensure_all_finite=False)
        if array.dtype.kind not in "fiub":  # what is left of lists that hold None
            array = check_array(array, dtype=float, ensure_all_finite=False)
        return array.astype(float) if array.dtype.itemsize > 8 else array

    def _is_ready_to_score(self, X: np.ndarray) -> bool:
        """Whether ``X`` holds native floats, in as many columns as were fitted."""
        floats = X.dtype.char in "fd" and X.dtype.isnative
        return floats and X.size > 0 and X.shape[1:] == (self.n_features_in_,)

    def _training_batch(self, X: RowsLike, sample_weight: NumbersLike | None) -> HostBatch:
        """Check the rows and weights to fit, and note the precision that they call for."""
        X = self._validate_rows(X, reset=not self.__sklearn_is_fitted__())
        if vars(self).get("_double_", False) and not is_double(X):
            X = np.asarray(X, np.float64)
        self._double_ = is_double(X)
        if sample_weight is None:
            return HostBatch(X)
        sample_weight = in_standard_types(sample_weight)
        if not isinstance(sample_weight, jax.Array):
            sample_weight = np.asarray(sample_weight, float)
        if sample_weight.shape not in ((), (len(X),)):
            raise ValueError(
                f"sample_weight must have shape ({len(X)},), one weight a row; "
                f"got {sample_weight.shape}."
            )
        weights = sample_weight if sample_weight.ndim else np.full(len(X), sample_weight)
        return HostBatch(X, weights=weights)

    def _precision_scope(self, X: NumpyOrJax | None = None) -> AbstractContextManager[object]:
        """A context in which JAX has float64 just if the model, or ``X``, is float64."""
        double_rows = X is not None and X.dtype.kind == "f" and is_double(X)
        return jax.enable_x64(self._double_ or double_rows)

    def _moments_of(
        self,
        rows: HostBatch,
        n_classes: int | None = None,
        *,
        diagonal: bool = False,
        pooled: bool = False,
        n_targets: int = 0,
        read_once: bool = False,
    ) -> Moments:
        """The moments of ``rows``, by class if ``n_classes`` is given. A fault raises."""
        after = functools.partial(summarise_after, vars(self).get("moments_"))
        moments = (after if read_once else summarise)(
            rows, n_classes, diagonal=diagonal, pooled=pooled, n_targets=n_targets
        )
        self._raise_if_faulty(moments)
        return moments

    def _merge_into(self, name: str, summary: Record) -> None:
        """Merge ``summary`` into the attribute ``name``, or start it."""
        setattr(self, name, vars(self)[name].merge(summary) if name in vars(self) else summary)

    def _set_model(self, model: Record, *, final: bool) -> None:
        """Store ``model``. A fault raises, unless more rows may yet come and could mend it."""
        if final or status_of(model) not in MENDED_BY_MORE_ROWS:
            self._raise_if_faulty(model)
        self.model_ = model

    def _raise_if_faulty(self, record: Record) -> None:
        """Raise for a fault in ``record``, naming classes and features as the user does."""
        names = vars(self)
        check(record, classes=names.get("classes_"), features=names.get("feature_names_in_"))

    def _score(
        self,
        score: ScoreFunction,
        X: RowsLike,
        *by_row: np.ndarray,
        model: Record | None = None,
        failed: FailureTest,
        **options: Any,
    ) -> PyTree:
        """``score(model, X, *by_row)``, which raises if ``failed`` holds for any row's result."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        X, model = self._validate_rows(X, reset=False), self.model_ if model is None else model
        with self._precision_scope(X):
            if not isinstance(X, jax.Array):
                result = self._score_on_host(score, model, X, by_row, options)
                bad = failed(np, result).any()
            elif self._stays_on_device(X):
                result = score(model, X, *by_row, **options)
                # The one value that leaves the device.
                bad = on_host(_any_failed(failed, result))
            else:
                beside = functools.partial(staging.put_beside, X)
                with jax.transfer_guard("allow"):
                    X = np.asarray(X)
                    values = self._score_on_host(score, model, X, by_row, options)
                result, bad = jax.tree.map(beside, values), failed(np, values).any()
            if bad:
                self._raise_if_faulty(model)
                row = int(np.argwhere(failed(np, jax.tree.map(np.asarray, result)))[0, 0])
                self._raise_for_row(X, row, options.get("missing"))
        return result

    def _score_on_host(
        self,
        score: ScoreFunction,
        model: Record,
        X: np.ndarray,
        by_row: tuple[np.ndarray, ...],
        options: dict[str, Any],
    ) -> PyTree:
        """``score`` host rows, padded to one of a few lengths."""
        is_warm = len(X) <= WARM_ROWS.get(self, 0)
        if is_warm and X.dtype.char not in "fd":
            X = X.astype(np.float64 if self._double_ else np.float32)
        if len(X) == staging.padded_length(len(X)) <= 16:
            arguments = named(model, None), as_jit_argument(X), *by_row
            return jax.tree.map(np.array, unguarded(score)(*arguments, **options))
        # A stream gives mvjax's own functions nothing but the rows, and may lend them in place,
        # which compiles for each alignment. It does neither for a partial.
        score = functools.partial(score) if is_warm or by_row else score
        return stream.apply(score, model, (X, *by_row), **options)

    def _stays_on_device(self, X: jax.Array) -> bool:
        """Whether to compile for this very number of rows, and not pad them on the host."""
        return len(X) > WARM_ROWS.get(self, 0) and staging.stays_on_device(X)

    def _as_transformed(self, result: NumpyOrJax) -> NumpyOrJax:
        """``result``, on the host if ``set_output`` will make a data frame of it."""
        chosen = getattr(self, "_sklearn_output_config", {})
        is_default = chosen.get("transform", get_config()["transform_output"]) == "default"
        return result if is_default else jax.device_get(result)

    def _raise_for_row(self, X: NumpyOrJax, row: int, missing: Policy | None) -> NoReturn:
        """Raise an error that says why row number ``row`` could not be scored."""
        values, names = np.asarray(X[row], float), vars(self).get("feature_names_in_")
        gaps = self._accepts_nan or missing == "marginalize"
        causes = [("infinity", np.isinf(values)), ("NaN", np.isnan(values) & (not gaps))]
        for cause, where in causes + self._invalid_values(values):
            if where.any():
                column = where.argmax() if names is None else names[where.argmax()]
                remedy = ", or set missing='marginalize'" * (cause == "NaN" and missing == "error")
                raise ValueError(
                    f"X contains {cause} in row {row}, column {column}. Replace it{remedy}."
                )
        raise ValueError(
            f"Row {row} of X cannot be scored: it overflows, or every class gives it probability 0."
        )

    def _invalid_values(self, values: np.ndarray) -> list[tuple[str, np.ndarray]]:
        """Further reasons that a row cannot be scored, and the columns where each holds."""
        return []


@functools.partial(jax.jit, static_argnums=0)
def _any_failed(failed: FailureTest, result: PyTree) -> jax.Array:
    return jnp.any(failed(jnp, result))
