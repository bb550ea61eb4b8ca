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
