"""Covariances shrunk toward a target, by a given or an estimated intensity.

>>> estimate = mv.shrinkage.ledoit_wolf(X)
>>> round(float(estimate.shrinkage), 4)
0.0076
"""

from mvjax._src.models.shrinkage import Shrunk, ledoit_wolf, oas, oas_from_moments, shrink

__all__ = ["Shrunk", "ledoit_wolf", "oas", "oas_from_moments", "shrink"]
