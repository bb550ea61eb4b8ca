"""Scoring rows under normals, with or without missing values."""

from jaxtyping import Array

from mvjax._src.core import checks
from mvjax._src.core.checks import Policy
from mvjax._src.ops.distances import Classes, distances
from mvjax._src.ops.marginals import Marginals, marginals


def score_classes(
    classes: Classes, X: Array, missing: Policy, null_space: Array | None, *, normalised: bool
) -> Array:
    """The ``classes.output`` at each point; ``normalised`` adds −½ log|2πΣₖ| to the scores."""
    checks.choice("missing", missing, checks.POLICIES)
    if missing == "marginalize":
        observed = Marginals(classes=classes, null_space=null_space, normalised=normalised)
        return marginals.at_points(observed, X)
    if normalised:
        classes = classes.replace(offsets=classes.offsets + classes.covariances.log_normaliser)
    return distances.at_points(classes, X)
