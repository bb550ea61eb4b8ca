"""Moments of rows whose memberships are their posteriors, worked out as the rows are read."""

import functools
from typing import NamedTuple

import jax
from jax import lax

from mvjax._src.core import validators
from mvjax._src.core.dtypes import cast_floats, working_dtype
from mvjax._src.io.staging import reduce_rows
from mvjax._src.linalg.arithmetic import Compensated
from mvjax._src.moments.record import Moments
from mvjax._src.moments.rows import from_sums
from mvjax._src.ops.class_sums import SumsAbout
from mvjax._src.ops.distances import Classes
from mvjax._src.ops.mixture_sums import Components, mixture_sums
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.solvers.sources import RowsByPosterior


class Expected(NamedTuple):
    """The moments of the classes, by the rows' posteriors; and Σ w·log p(x)."""

    moments: Moments
    log_likelihood: Compensated

    def merge(self, other: "Expected") -> "Expected":
        """The same for the rows of both."""
        return Expected(
            self.moments.merge(other.moments), self.log_likelihood.plus(other.log_likelihood)
        )


def expect(labelled: RowsByPosterior, *, diagonal: bool = False, pooled: bool = False) -> Expected:
    """EM's expectation step."""
    return reduce_rows(_expect_batch, labelled.rows, labelled.classes, diagonal, pooled)


@functools.partial(jax.jit, static_argnames=("diagonal", "pooled"))
def _expect_batch(batch: Batch, classes: Classes, diagonal: bool, pooled: bool) -> Expected:
    classes = cast_floats(classes, working_dtype(classes, batch.X))
    form = {"diagonal": diagonal, "pooled": pooled}
    centres = lax.stop_gradient(classes.means)  # the moments do not depend on them
    about = SumsAbout(centres=centres, diagonal=diagonal, pooled=pooled)
    sums, log_likelihood = mixture_sums(Components(classes, about), batch)
    moments = from_sums(centres, sums, validators.of_weights(batch.weights), **form)
    return Expected(moments, Compensated.exactly(log_likelihood))
