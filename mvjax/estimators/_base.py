"""What every wrapper shares: validation, precision, chunked calls, and all-or-nothing fits."""

import copy
import functools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from mvjax import stream
from mvjax._core import checks
from mvjax._core.compiled import as_jit_argument
from mvjax._core.status import Status, check
from mvjax._rows import staging
from mvjax._rows.staging import HostBatch
from mvjax.moments import Moments, summarise

Method = TypeVar("Method", bound=Callable[..., Any])

MENDED_BY_MORE_ROWS = {
    Status.TOO_FEW_ROWS,
    Status.SINGULAR,
    Status.SINGULAR_CLASS,
    Status.ZERO_VARIANCE,
    Status.ILL_CONDITIONED,
}


def atomic(method: Method) -> Method:
    """Run a fitting method on a draft, which replaces the estimator's state only if it succeeds."""

    @functools.wraps(method)
    def fit(self: "Estimator", *args: Any, **kwargs: Any) -> "Estimator":
        draft = copy.copy(self)
        if method.__name__ != "partial_fit":
            draft.__dict__ = {name: v for name, v in vars(self).items() if not name.endswith("_")}
        method(draft, *args, **kwargs)
        self.__dict__ = draft.__dict__
        return self

    return cast(Method, fit)


def attribute(getter: Callable[[Any], Any]) -> Any:
    """A fitted attribute, worked out from the model when it is read, as read-only NumPy."""

    def frozen(array: Any) -> Any:
        array = np.array(array)
        array.flags.writeable = False  # a write would change nothing but this copy
        return array[()]

    @functools.wraps(getter)
    def read(self: "Estimator") -> Any:
        check_is_fitted(self)
        with self._precision():
            return jax.tree.map(frozen, getter(self))

    return property(read)


def is_double(array: Any) -> bool:
    """Whether ``array`` is computed in float64. As in scikit-learn, NumPy's integers are."""
    if isinstance(array, jax.Array):
        return array.dtype.itemsize == 8
    return array.dtype.kind != "f" or array.dtype.itemsize >= 8


def refuse(name: str, value: Any, reason: str) -> None:
    """Raise for an argument that cannot be honoured."""
    raise ValueError(f"{name}={value!r} is not supported: {reason}.")


class Estimator(BaseEstimator):
    """A thin, stateful shell around one of mvjax's models, which it holds as ``model_``."""

    model_: Any
    _double_: bool
    _fills_gaps = False

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def _rows(self, X: Any, *, reset: bool) -> Any:
        """Check shape and names, with no copy. The pass itself finds values that are not finite."""
        if isinstance(X, jax.Array):
            return validate_data(self, checks.rows(X), reset=reset, skip_check_array=True)
        plain = type(X) is np.ndarray and X.dtype.char in "fd" and X.dtype.isnative and X.size
        unnamed = not reset and "feature_names_in_" not in vars(self)
        if plain and unnamed and X.shape[1:] == (self.n_features_in_,):
            return X  # the full check would outlast scoring one row
        X = as_jit_argument(X) if np.ma.isMaskedArray(X) else X
        X = validate_data(self, X, reset=reset, ensure_all_finite=False)
        if X.dtype.kind not in "fiub":  # what is left of lists that hold None
            X = check_array(X, dtype=float, ensure_all_finite=False)
        return X.astype(float) if X.dtype.itemsize > 8 else X

    def _training(self, X: Any, sample_weight: Any) -> tuple[Any, Any]:
        """Check the rows and weights to fit, and note the precision that they call for."""
        X = self._rows(X, reset=not self.__sklearn_is_fitted__())
        self._double_ = vars(self).get("_double_", False) or is_double(X)
        if sample_weight is None:
            return X, None
        if not isinstance(sample_weight, jax.Array):
            sample_weight = np.asarray(sample_weight, float)
        if sample_weight.shape not in ((), (len(X),)):
            raise ValueError(
                f"sample_weight must have shape ({len(X)},), one weight a row; "
                f"got {sample_weight.shape}."
            )
        return X, sample_weight if sample_weight.ndim else np.full(len(X), sample_weight)

    def _precision(self, X: Any = None) -> AbstractContextManager[Any]:
        floats = X is not None and X.dtype.kind == "f"
        return jax.enable_x64(self._double_ or (floats and is_double(X)))

    def _summary(self, summarise: Callable[..., Any], *batch: Any, **options: Any) -> Any:
        """The moments or counts of a batch, which ends with its weights or None."""
        summary = stream.reduce(summarise, batch, weighted=True, **options)
        self._check(summary)
        return summary

    def _summarise(self, rows: HostBatch, n_classes: int | None = None, **form: bool) -> Moments:
        """The moments of ``rows``, once they are seen to have no fault."""
        moments = summarise(rows, n_classes, **form)
        self._check(moments)
        return moments

    def _accumulate(self, name: str, summary: Any) -> None:
        """Merge ``summary`` into the attribute ``name``, or start it."""
        setattr(self, name, vars(self)[name].merge(summary) if name in vars(self) else summary)

    def _adopt(self, model: Any, *, final: bool) -> None:
        """Hold ``model``. Until the fit is final, a fault that more rows may mend waits for use."""
        if final or status_of(model) not in MENDED_BY_MORE_ROWS:
            self._check(model)
        self.model_ = model

    def _check(self, record: Any) -> None:
        names = vars(self)
        check(record, classes=names.get("classes_"), features=names.get("feature_names_in_"))

    def _score(
        self, score: Callable[..., Any], X: Any, *, model: Any = None, failed: Any, **options: Any
    ) -> Any:
        """``score`` the rows, and raise if ``failed`` holds for the result of any."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        X, model = self._rows(X, reset=False), self.model_ if model is None else model
        with self._precision(X):
            if isinstance(X, jax.Array):
                result = score(model, X, **options)
                bad = jax.device_get(_any(failed, result))  # the one value that leaves the device
            else:
                if len(X) == staging.padded_length(len(X)) <= 16:
                    result = np.array(score(model, X, **options))
                else:
                    result = stream.apply(score, model, X, **options)
                bad = failed(np, result).any()
            if bad:
                self._check(model)
                row = int(np.argwhere(failed(np, np.asarray(result)))[0, 0])
                self._explain(X, row, options.get("missing"))
        return result

    def _explain(self, X: Any, row: int, missing: str | None) -> None:
        values, names = np.asarray(X[row], float), vars(self).get("feature_names_in_")
        gaps = self._fills_gaps or missing == "marginalize"
        causes = [("infinity", np.isinf(values)), ("NaN", np.isnan(values) & (not gaps))]
        for cause, where in causes + self._strays(values):
            if where.any():
                column = where.argmax() if names is None else names[where.argmax()]
                remedy = ", or set missing='marginalize'" * (cause == "NaN" and missing == "error")
                raise ValueError(
                    f"X contains {cause} in row {row}, column {column}. Replace it{remedy}."
                )
        raise ValueError(
            f"Row {row} of X cannot be scored: it overflows, or every class gives it probability 0."
        )

    def _strays(self, values: np.ndarray) -> list[tuple[str, np.ndarray]]:
        """Further reasons that a row cannot be scored, and the columns where each holds."""
        return []


def status_of(record: Any) -> Status:
    """A record's status, on the host."""
    return Status(jax.device_get(record.fault)[0])


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn about the fit that is under way."""
    warnings.warn(message, category, stacklevel=2)


def warn_of_small_weights(moments: Moments) -> None:
    """Warn of weights that sum to 1, which an estimate of shrinkage takes for a single row."""
    if moments.weight.sum() < 2 <= moments.count.sum():
        warn(
            "A weight counts copies of its row, and these sum to less than two rows, so the "
            "shrinkage is too strong. Scale them to sum to the number of rows."
        )


def not_finite(xp: Any, result: Any) -> Any:
    """Failed rows of an affine result, in which one bad value reaches every column."""
    return ~xp.isfinite(result if result.ndim == 1 else result[:, 0])


@functools.partial(jax.jit, static_argnums=0)
def _any(failed: Callable[..., Any], result: jax.Array) -> jax.Array:
    return failed(jnp, result).any()
