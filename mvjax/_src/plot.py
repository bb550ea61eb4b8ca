"""Pictures of fitted models. They need Matplotlib, which the ``plot`` extra installs."""

import colorsys
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, to_rgb

from mvjax import discriminant, fisher, gaussian
from mvjax._src.core import checks
from mvjax._src.core.feature_names import agreed, columns_of
from mvjax._src.core.records import Record
from mvjax._src.core.status import check
from mvjax._src.io.arrays import as_numbers
from mvjax._src.io.host_types import LabelsLike, RowsLike
from mvjax._src.models.discriminant.record import Discriminant
from mvjax._src.models.fisher import Fisher
from mvjax._src.models.gaussian.record import Gaussian

_Limits = tuple[tuple[float, float], tuple[float, float]]
_Names = Sequence[object] | np.ndarray
_Model = TypeVar("_Model", bound=Record)


class _Wrapper(Protocol):
    """A fitted wrapper from ``mvjax.estimators``, which this module does not import."""

    @property
    def model_(self) -> Record: ...


def ellipses(
    model: Gaussian | Discriminant | _Wrapper,
    *,
    level: float | Sequence[float] = 0.95,
    classes: _Names | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Outline the ellipse that holds ``level`` of each normal's mass, and mark its mean.

    The nearest mean and the inner product estimate no covariance, so they are drawn as circles.

    Args:
        model: A two-feature Gaussian or Discriminant, or a fitted wrapper of one.
        level: A share between 0 and 1, or several.
        classes: A name for each class, for the legend.
        ax: The axis to draw on; by default the current one.

    Returns:
        The axis.

    >>> from mvjax import plot
    >>> ax = plot.ellipses(mv.discriminant.fit(X[:, :2], y, 3), level=[0.5, 0.95])
    """
    record, names = _unwrap(model, (Gaussian, Discriminant), classes)
    means, covariances, present = _normals(record)
    levels = np.atleast_1d(np.asarray(level, float))
    if levels.ndim != 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"level must be one share or several, between 0 and 1; got {level!r}.")

    ax = ax or plt.gca()
    for k in present:
        lines = [ax.plot(*_outline(means[k], covariances[k], p).T, c=colour(k))[0] for p in levels]
        lines[0].set_label(_as_given(names[k]))
        x, y = means[k]
        ax.scatter(x, y, color=colour(k), marker="P", edgecolors="black", s=60, zorder=3)
    _name_axes(ax, record)
    return ax


def decision_regions(
    model: Discriminant | _Wrapper,
    X: RowsLike | None = None,
    y: LabelsLike | None = None,
    *,
    limits: _Limits | None = None,
    resolution: int = 512,
    classes: _Names | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Shade the plane by predicted class, under the rows ``X`` coloured by their labels ``y``.

    Args:
        model: A two-feature Discriminant, or a fitted wrapper of one.
        X: n × 2 rows to draw, if any.
        y: Their labels: numbers from 0 or, for a wrapper, its own labels.
        limits: ``((left, right), (bottom, top))``. By default they take in the class means and the
            rows or, with no rows, the ellipses.
        resolution: How many cells lie along each side.
        classes: A name for each class, for the legend.
        ax: The axis to draw on; by default the current one.

    Returns:
        The axis.

    >>> from mvjax import plot
    >>> ax = plot.decision_regions(mv.discriminant.fit(X[:, :2], y, 3), X[:, :2], y)
    """
    record, names = _unwrap(model, (Discriminant,), classes)
    means, covariances, present = _normals(record)
    checks.whole_number("resolution", resolution, 2)
    checks.size_limit("The grid", (resolution, resolution, 2), np.float64, "Lower the resolution")
    if (X is None) != (y is None):
        raise ValueError("Give both X and y, or neither.")
    if X is None:
        rows, codes = np.empty((0, 2)), np.empty(0, int)
        shown = np.vstack([_outline(means[k], covariances[k], 0.99) for k in present])
    else:
        rows = _validate_rows(X, 2, record)
        codes = _label_indices(y, len(rows), getattr(model, "classes_", range(len(means))))
        shown = np.vstack([rows[np.isfinite(rows).all(1)], means[present]])
    box = _limits_around(shown) if limits is None else np.asarray(limits, float)
    if box.shape != (2, 2) or not (np.isfinite(box).all() and (box[:, 0] < box[:, 1]).all()):
        raise ValueError(f"limits must be ((left, right), (bottom, top)), rising; got {limits!r}.")

    centres = box[:, :1] + np.diff(box) * (np.arange(resolution) + 0.5) / resolution
    grid = np.stack(np.meshgrid(*centres), -1)
    labels = _evaluate(discriminant.predict, record, grid, record.means.dtype)

    ax = ax or plt.gca()
    ax.imshow(
        np.ma.masked_less(labels, 0),
        cmap=ListedColormap([colour(k) for k in range(len(means))]),
        vmin=-0.5,
        vmax=len(means) - 0.5,
        alpha=0.2,
        origin="lower",
        extent=tuple(box.ravel()),
        aspect=ax.get_aspect(),
        interpolation="nearest",
    )
    for k in np.union1d(present, codes):
        _scatter(ax, rows[codes == k], k, names[k])
    ax.set(xlim=box[0], ylim=box[1])
    _name_axes(ax, record)
    return ax


def fisher_projection(
    model: Fisher | _Wrapper,
    X: RowsLike,
    y: LabelsLike,
    *,
    n_components: int | None = None,
    classes: _Names | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The rows' two leading coordinates by class or, for one, a histogram of each class.

    Args:
        model: A Fisher record, or a fitted ``LinearDiscriminantAnalysis``.
        X: n × d rows.
        y: Their labels: numbers from 0 or, for a wrapper, its own labels.
        n_components: 1 or 2; by default 2 if the model has as many.
        classes: A name for each class, for the legend.
        ax: The axis to draw on; by default the current one.

    Returns:
        The axis.

    >>> from mvjax import plot
    >>> plot.fisher_projection(mv.fisher.fit(X, y, 3), X, y).get_xlabel()
    'Fisher direction 1 (λ = 32.2)'
    """
    wrapper, model = model, getattr(model, "projection_", model)
    if not isinstance(model, Fisher):
        raise TypeError(
            "Expected the result of mvjax.fisher.fit, or a fitted LinearDiscriminantAnalysis; "
            f"got {type(model).__name__}."
        )
    checks.not_a_stack(model)
    check(model)
    most = min(len(model.eigenvalues), 2)
    r = most if n_components is None else n_components
    checks.whole_number("n_components", r, 1, most)
    rows, known = _validate_rows(X, len(model.mean), model), getattr(wrapper, "classes_", None)
    codes, classes = (
        _label_indices(y, len(rows), known),
        known if classes is None else list(classes),
    )
    if classes is not None and len(classes) <= codes.max():
        raise ValueError(f"classes has {len(classes)} names, but y goes up to {codes.max()}.")
    points = _evaluate(fisher.transform, model, rows, model.mean.dtype)[:, :r]
    finite = np.isfinite(points).all(1)
    points, codes = points[finite], codes[finite]

    ax = ax or plt.gca()
    bins = np.histogram_bin_edges(points[:, 0], 40).tolist()
    for k in np.unique(codes):
        own, name = points[codes == k], k if classes is None else classes[k]
        if r == 1:
            ax.hist(own[:, 0], bins, color=colour(k), alpha=0.6, label=_as_given(name))
        else:
            _scatter(ax, own, k, name)
    values = np.asarray(model.eigenvalues)
    titles = [f"Fisher direction {j + 1} (λ = {values[j]:.3g})" for j in range(r)]
    ax.set(xlabel=titles[0], ylabel="rows" if r == 1 else titles[1])
    return ax


def feature_effects(
    values: RowsLike, *, names: _Names | None = None, top: int = 15, ax: Axes | None = None
) -> Axes:
    """Bars of one row's ``contributions`` or ``evidence``, by feature, the largest in size on top.

    A value that is not finite has no bar, and is written out instead.

    Args:
        values: d values: a vector, a pandas series, or an array or frame of one row.
        names: A name for each feature; by default those of the series or frame, or its number.
        top: The most features to show.
        ax: The axis to draw on; by default the current one.

    Returns:
        The axis.

    >>> from mvjax import plot
    >>> ax = plot.feature_effects(mv.gaussian.contributions(mv.gaussian.fit(X), X[0]))
    """
    checks.whole_number("top", top, 1)
    row = np.asarray(as_numbers(values), float)
    if not row.size or row.shape[:-1] not in ((), (1,)) or not row.ndim:
        raise ValueError(f"values must be those of one row; got shape {row.shape}.")
    row, columns = row.ravel(), columns_of(values, "values")
    if names is None:
        names = columns.names if columns else range(len(row))
    if len(names := list(names)) != len(row):
        raise ValueError(f"names must name each of {len(row)} features; got {len(names)}.")

    order = np.argsort(-np.abs(row), kind="stable")[:top]
    shown, places = row[order], -np.arange(len(order))
    ax, finite = ax or plt.gca(), np.isfinite(shown)
    colours = [colour(int(value < 0)) for value in shown]
    bars = ax.barh(places, np.where(finite, shown, 0), color=colours)
    ax.bar_label(bars, np.where(finite, "", shown.astype(str)), padding=3)
    ax.set_yticks(places, [_as_given(names[j]) for j in order])
    ax.axvline(0, color="black", lw=0.8)
    ax.set_xlabel("fall when the feature is left out")
    return ax


def colour(k: int) -> tuple[float, float, float]:
    """The RGB colour of class ``k``: from Matplotlib's cycle, then new hues, so none repeats.

    Args:
        k: The class's number, from 0.

    Returns:
        Red, green and blue, each from 0 to 1.

    >>> from mvjax import plot
    >>> plot.colour(0) == plot.colour(1)
    False
    """
    cycle = plt.rcParams["axes.prop_cycle"].by_key().get("color", [])
    if k < len(cycle):
        return to_rgb(cycle[k])
    # Steps of the golden ratio stay well apart, with no need to know how many classes follow.
    return colorsys.hsv_to_rgb(k * (5**0.5 - 1) / 2 % 1, 0.7, 0.7)


# Any: the record is of one of ``types``, which is checked here at run time.
def _unwrap(model: object, types: tuple[type, ...], classes: _Names | None) -> tuple[Any, _Names]:
    """The faultless two-feature model that ``model`` is or holds, and the names of its classes."""
    if hasattr(model, "fit") and not hasattr(model, "model_"):
        raise ValueError(
            f"This {type(model).__name__} holds no model: use one from mvjax.estimators, "
            "and call fit first."
        )
    record: Any = getattr(model, "model_", model)
    if not any(isinstance(record, kind) for kind in types):
        wanted = " or a ".join(kind.__name__ for kind in types)
        raise TypeError(f"Expected a {wanted}, or a wrapper of one; got {type(model).__name__}.")
    checks.not_a_stack(record)
    k, d = (1, len(record.mean)) if isinstance(record, Gaussian) else record.means.shape
    if d != 2:
        raise ValueError(
            f"This plot needs two features, but the model has {d}. "
            "Fit it to two columns, or to two of Fisher's coordinates."
        )
    names = getattr(model, "classes_", range(k)) if classes is None else list(classes)
    if len(names) != k:
        raise ValueError(f"classes must have a name for each of {k} classes; got {len(names)}.")
    columns = columns_of(record, "model")
    check(record, classes=names, features=columns.names if columns else None)
    return record, names


def _normals(model: Gaussian | Discriminant) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each class's mean and full covariance, and the classes that can be predicted."""
    if isinstance(model, Gaussian):
        mean, covariance = np.asarray(model.mean, float), np.asarray(model.covariance, float)
        return mean[None], covariance[None], np.array([0])
    means, covariances = np.asarray(model.means, float), np.asarray(model.covariances, float)
    covariances = covariances if covariances.ndim == 3 else covariances[:, None] * np.eye(2)
    present = np.flatnonzero(np.asarray(model.priors))
    return means, np.broadcast_to(covariances, (len(means), 2, 2)), present


def _outline(mean: np.ndarray, covariance: np.ndarray, level: float) -> np.ndarray:
    """Points along the ellipse that holds ``level`` of a normal's mass."""
    # A valid classifier may have a redundant column, which flattens its ellipses to segments.
    with jax.enable_x64(True):
        normal = gaussian.from_covariance(0 * mean, covariance, allow_singular=True)
        return mean + np.asarray(gaussian.ellipse(normal, level, n_points=129))


def _limits_around(points: np.ndarray) -> np.ndarray:
    low, high = points.min(0), points.max(0)
    margin = np.where(high > low, (high - low) / 20, np.maximum(np.abs(low) / 20, 0.5))
    return np.column_stack([low - margin, high + margin])


def _evaluate(
    function: Callable[[_Model, np.ndarray], jax.Array],
    model: _Model,
    points: np.ndarray,
    dtype: np.dtype,
) -> np.ndarray:
    """``function(model, points)``, in the model's ``dtype``."""
    # A wrapper's model may be float64 while the global flag is off.
    with jax.enable_x64(dtype == np.float64):
        return np.asarray(function(model, points.astype(dtype)))


def _validate_rows(X: RowsLike, d: int, model: Record) -> np.ndarray:
    """``X`` as floats, once its columns are seen to be the model's."""
    agreed([columns_of(model, "model"), columns_of(X, "X")])
    rows = np.asarray(as_numbers(X), float)
    if rows.ndim != 2 or rows.shape[1] != d or not len(rows):
        raise ValueError(f"X must be rows × {d} features, as the model is; got shape {rows.shape}.")
    return rows


def _label_indices(y: LabelsLike | None, n: int, known: _Names | None) -> np.ndarray:
    """Each label's position among ``known``; with none known, the labels are the positions."""
    labels = np.asarray(y)
    if labels.shape != (n,):
        raise ValueError(f"y must hold one label a row, shape {(n,)}; got shape {labels.shape}.")
    if known is None:
        numbers = labels.dtype.kind in "fiub" and np.isfinite(labels).all()
        if not numbers or (labels < 0).any() or (labels % 1).any():
            raise ValueError("y must hold whole numbers from 0. Pass their names as classes.")
        return labels.astype(int)
    position = {label: k for k, label in enumerate(np.asarray(known).tolist())}
    try:
        return np.array([position[label] for label in labels.tolist()])
    except KeyError as unknown:
        raise ValueError(f"y holds {unknown}, which is not a class of the model.") from None


def _scatter(ax: Axes, points: np.ndarray, k: int, name: object) -> None:
    x, y = points.T
    ax.scatter(x, y, s=14, color=colour(k), edgecolors="white", lw=0.3, label=_as_given(name))


def _as_given(name: object) -> str:
    """A label that shows ``name``. Matplotlib reads $…$ as mathematics, and hides a leading _."""
    text = str(name)
    if plt.rcParams["text.parse_math"]:
        text = text.replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" * text.startswith("_") + text


def _name_axes(ax: Axes, model: Record) -> None:
    for axis, name in zip((ax.xaxis, ax.yaxis), model.feature_names or (), strict=False):
        axis.set_label_text(_as_given(name))
