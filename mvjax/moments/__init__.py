"""Weight, mean and centred scatter: all that a normal model needs to know about its rows.

Moments merge exactly, so batches, devices and hosts can each summarise their own rows:

>>> whole = mv.moments.merge(mv.moments.compute(X[:40]), mv.moments.compute(X[40:]))
>>> bool(jnp.allclose(whole.covariance(), mv.covariance(X), atol=1e-5))
True
"""

from mvjax.moments._algebra import merge, scale, total
from mvjax.moments._record import Moments
from mvjax.moments._rows import by_class, compute
from mvjax.moments._selection import of_class, resize, select
from mvjax.moments._stacks import by_group, rolling, running
from mvjax.moments._statistics import from_statistics
from mvjax.moments._subtraction import subtract

__all__ = [
    "Moments",
    "by_class",
    "by_group",
    "compute",
    "from_statistics",
    "merge",
    "of_class",
    "resize",
    "rolling",
    "running",
    "scale",
    "select",
    "subtract",
    "total",
]

# isort: split
# For the rest of mvjax, and not for users.
from mvjax.moments._algebra import about_origin as about_origin
from mvjax.moments._record import check_form as check_form
from mvjax.moments._record import degrees_of_freedom as degrees_of_freedom
from mvjax.moments._record import diagonal_of as diagonal_of
from mvjax.moments._record import scatter_of_steps as scatter_of_steps
from mvjax.moments._record import totals_of as totals_of
from mvjax.moments._record import with_class_axis as with_class_axis
from mvjax.moments._rows import correlation as correlation
from mvjax.moments._rows import covariance as covariance
from mvjax.moments._rows import from_sums as from_sums
from mvjax.moments._rows import moving_with as moving_with
from mvjax.moments._rows import summarise as summarise
from mvjax.moments._selection import pool as pool
from mvjax.moments._selection import renumber as renumber
from mvjax.moments._statistics import as_moments as as_moments
