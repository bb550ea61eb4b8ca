"""Fitting for a caller on the host, who can look at a status and try again with a floor."""

import dataclasses
from typing import NamedTuple

import jax
from jaxtyping import Array, Bool

from mvjax._src.core.checks import PerClass
from mvjax._src.core.status import Status
from mvjax._src.io.staging import HostBatch
from mvjax._src.linalg.low_rank import LowRank
from mvjax._src.models.discriminant.fitting import from_scatters
from mvjax._src.models.discriminant.kinds import Kind, task_of
from mvjax._src.models.discriminant.record import Discriminant
from mvjax._src.moments.record import Moments
from mvjax._src.solvers import estimator
from mvjax._src.solvers.intensity import Scatters, moments_of, shrink_standardised
from mvjax._src.solvers.regularisation import Regularisation
from mvjax._src.solvers.wide import WideScatter


class HostFit(NamedTuple):
    """A classifier, and what its caller must keep or warn about.

    Attributes:
        moments: Those of the classes. After a low-rank fit they are only diagonal.
        shrinkage: The one used, which is a number even if it was asked for by name.
        floor: The share of its variance that each column had to gain, or 0.
    """

    model: Discriminant
    moments: Moments
    shrinkage: PerClass | str | None
    floor: float = 0.0


def fit_on_host(
    rows: HostBatch | None,
    moments: Moments | None,
    n_classes: int,
    kind: Kind,
    priors: PerClass | None,
    options: Regularisation,
    *,
    floor: float,
    standardise: bool = False,
) -> HostFit:
    """The classifier for ``rows``, for their class ``moments``, or for both.

    Args:
        floor: The smoothing of a second fit, if in the first the classes differ in a direction
            where they have no variance. With 0 there is no second fit.
        standardise: Whether to shrink each class on its own, as Ledoit and Wolf would shrink its
            standardised rows. ``moments`` must then not be pooled.
    """
    task = task_of(kind, n_classes)
    scatters: Scatters
    if moments is not None:
        scatters = moments
    elif standardise:
        assert rows is not None
        unpooled = dataclasses.replace(task, pooled=False)
        scatters = estimator.scatters_for(unpooled, options.replace(shrinkage="auto"), rows)
    else:
        assert rows is not None
        # Most unregularised wide rows need the floor, which spares them a d × d scatter.
        expects_floor = kind == "linear" and not options.may_add_variance
        floored = options.replace(smoothing=floor)
        scatters = estimator.scatters_for(task, floored if expects_floor else options, rows)
        if expects_floor and isinstance(scatters, WideScatter):
            model = from_scatters(scatters, rows, kind, priors, floored)
            if not _has_status(model, Status.OK):
                return HostFit(model, scatters.moments, options.shrinkage)
            if jax.device_get(_separates_off_span(model)):
                return HostFit(model, scatters.moments, options.shrinkage, floor)
            scatters = estimator.scatters_for(task, options, rows)

    moments = moments_of(scatters)
    if standardise:
        scatters, rows = shrink_standardised(scatters, rows), None
    elif isinstance(options.shrinkage, str):
        options = estimator.resolve_shrinkage(task, options, rows, scatters)
    model = from_scatters(scatters, rows, kind, priors, options)
    floor = floor if _has_status(model, Status.ZERO_VARIANCE) else 0.0
    if floor:
        model = from_scatters(scatters, rows, kind, priors, options.replace(smoothing=floor))
    return HostFit(model, moments, options.shrinkage, floor)


def _has_status(model: Discriminant, status: Status) -> bool:
    return jax.device_get(model.fault)[0] == status.value


@jax.jit
def _separates_off_span(model: Discriminant) -> Bool[Array, ""]:
    """Whether a low-rank model's classes differ mostly where only its floor gives any variance."""
    assert isinstance(model.structure, LowRank)
    return model.structure.first().share_off_span(model.means - model.centre[None]) > 0.5
