"""Weight, mean and centred scatter: all that a normal model needs to know about its rows.

Moments merge exactly, so batches, devices and hosts can each summarise their own rows:

>>> whole = mv.moments.merge(mv.moments.compute(X[:40]), mv.moments.compute(X[40:]))
>>> bool(jnp.allclose(whole.covariance(), mv.covariance(X), atol=1e-5))
True
"""

from mvjax._src.moments.across import merge_across
from mvjax._src.moments.algebra import scale, total
from mvjax._src.moments.groups import by_group
from mvjax._src.moments.record import Moments, merge
from mvjax._src.moments.rows import by_class, compute, empty
from mvjax._src.moments.selection import of_class, resize, select
from mvjax._src.moments.statistics import from_statistics
from mvjax._src.moments.subtraction import subtract
from mvjax._src.moments.windows import rolling, running

__all__ = [
    "Moments",
    "by_class",
    "by_group",
    "compute",
    "empty",
    "from_statistics",
    "merge",
    "merge_across",
    "of_class",
    "resize",
    "rolling",
    "running",
    "scale",
    "select",
    "subtract",
    "total",
]
