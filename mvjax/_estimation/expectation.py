"""Moments of rows whose memberships are their posteriors, worked out as the rows are read."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from mvjax._core import status
from mvjax._core.compiled import compiled
from mvjax._core.dtypes import cast_floats, working_dtype
from mvjax._linalg.arithmetic import Compensated
from mvjax._passes.class_sums import Frame, SumsAbout
from mvjax._passes.distances import Classes
from mvjax._passes.mixture_sums import Components, mixture_sums
from mvjax._rows.batch import Batch
from mvjax._rows.staging import HostBatch, reduce_rows
from mvjax.moments import Moments, from_sums


class RowsByPosterior(NamedTuple):
    """Rows, and the classes that label them softly. The classes' scores are log p(x, k)."""

    rows: Batch | HostBatch
    classes: Classes


class Expected(NamedTuple):
    """The moments of the classes, by the rows' posteriors; and Σ w·log p(x)."""

    moments: Moments
    log_likelihood: Compensated

    def merge(self, other: "Expected") -> "Expected":
        """The same for the rows of both."""
        return Expected(
            self.moments.merge(other.moments), self.log_likelihood.plus(other.log_likelihood)
        )


def expect(
    labelled: RowsByPosterior,
    *,
    frame: Frame | None = None,
    diagonal: bool = False,
    pooled: bool = False,
) -> Expected:
    """EM's expectation step, with the moments taken in ``frame``."""
    return reduce_rows(_of_batch, labelled.rows, labelled.classes, frame, diagonal, pooled)


@compiled("diagonal", "pooled")
def _of_batch(
    batch: Batch, classes: Classes, frame: Frame | None, diagonal: bool, pooled: bool
) -> Expected:
    classes = cast_floats(classes, working_dtype(classes, batch.X))
    form = {"diagonal": diagonal, "pooled": pooled}
    # The moments do not depend on the centres. A frame has its origins at the means already.
    centres = lax.stop_gradient(classes.means) if frame is None else jnp.zeros_like(classes.means)
    about = SumsAbout(centres=centres, frame=frame, **form)
    sums, log_likelihood = mixture_sums(Components(classes, about), batch)
    moments = from_sums(centres, sums, status.of_weights(batch.weights), **form)
    return Expected(moments, Compensated.exactly(log_likelihood))
