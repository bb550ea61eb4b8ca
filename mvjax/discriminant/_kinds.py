"""The kinds of classifier, and the moments that each needs."""

from typing import Literal, NamedTuple, get_args

from mvjax._core import checks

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


class Form(NamedTuple):
    """Whether a kind's covariances are diagonal, and whether its classes pool their scatter."""

    diagonal: bool
    pooled: bool


def form_of(kind: Kind) -> Form:
    """The moments that ``kind`` needs."""
    checks.choice("kind", kind, KINDS)
    return Form(
        diagonal=kind not in ("quadratic", "linear"),
        pooled=kind not in ("quadratic", "naive_bayes"),
    )
