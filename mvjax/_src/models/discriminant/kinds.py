"""The kinds of classifier, and the moments that each needs."""

from typing import Literal, NamedTuple, get_args

from mvjax._src.core import checks
from mvjax._src.solvers.problem import Task

Kind = Literal[
    "quadratic",
    "linear",
    "naive_bayes",
    "diagonal_linear",
    "spherical",
    "nearest_mean",
    "inner_product",
]
KINDS: tuple[Kind, ...] = get_args(Kind)
MEANS_ONLY = ("nearest_mean", "inner_product")


class MomentsNeeded(NamedTuple):
    """Whether a kind's covariances are diagonal, and whether its classes pool their scatter."""

    diagonal: bool
    pooled: bool


def moments_needed(kind: Kind) -> MomentsNeeded:
    """The moments that ``kind`` needs."""
    checks.choice("kind", kind, KINDS)
    return MomentsNeeded(
        diagonal=kind not in ("quadratic", "linear"),
        pooled=kind not in ("quadratic", "naive_bayes"),
    )


def task_of(kind: Kind, n_classes: int) -> Task:
    """What the estimator must find for ``kind``."""
    diagonal, pooled = moments_needed(kind)
    if kind in MEANS_ONLY:
        return Task(n_classes, "identity")
    if kind == "spherical":
        return Task(n_classes, "spherical")
    return Task(n_classes, "diagonal" if diagonal else "full", pooled)


def check_has_covariance(kind: Kind) -> None:
    """Refuse the kinds that have means alone, and so no density."""
    checks.choice("kind", kind, KINDS)
    if kind in MEANS_ONLY:
        raise ValueError(f"kind={kind!r} has no covariance, and so no density: use 'spherical'.")


def covariance_shapes(k: int, d: int) -> dict[Kind, tuple[int, ...] | None]:
    """The shape in which users give each kind's covariances."""
    return dict(zip(KINDS, [(k, d, d), (d, d), (k, d), (d,), (), None, None], strict=True))


def check_covariances(kind: Kind, means: tuple[int, ...], shape: tuple[int, ...] | None) -> None:
    """Refuse covariances whose ``shape`` does not suit ``kind`` and the shape of the ``means``."""
    checks.choice("kind", kind, KINDS)
    if (expected := covariance_shapes(*means)[kind]) != shape:
        raise ValueError(f"kind={kind!r} takes covariances of shape {expected}; got {shape}.")
