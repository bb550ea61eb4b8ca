"""Weight, mean and centred scatter: all that a normal model needs to know about its rows.

Moments merge exactly, so batches, devices and hosts can each summarise their own rows:

>>> whole = mv.moments.merge(mv.moments.compute(X[:40]), mv.moments.compute(X[40:]))
>>> bool(jnp.allclose(whole.covariance(), mv.covariance(X), atol=1e-5))
True
"""

from mvjax.moments._across import merge_across
from mvjax.moments._algebra import scale, total
from mvjax.moments._record import Moments, merge
from mvjax.moments._rows import by_class, compute, empty
from mvjax.moments._selection import of_class, resize, select
from mvjax.moments._stacks import by_group, rolling, running
from mvjax.moments._statistics import from_statistics
from mvjax.moments._subtraction import subtract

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
