"""Weight, mean and centred scatter: all that a normal model needs to know about its rows.

Moments merge exactly, so batches, devices and hosts can each summarise their own rows:

>>> whole = mv.moments.merge(mv.moments.compute(X[:40]), mv.moments.compute(X[40:]))
>>> bool(jnp.allclose(whole.covariance(), mv.covariance(X), atol=1e-5))
True
"""

from mvjax.moments._algebra import Moments, merge, total
from mvjax.moments._passes import by_class, compute

__all__ = ["Moments", "by_class", "compute", "merge", "total"]
