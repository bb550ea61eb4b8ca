"""Fill NaNs with column means, or by regression on each row's other features.

>>> gappy = X.at[::7, 2].set(jnp.nan)
>>> filled = mv.impute.transform(mv.impute.fit(gappy), gappy)
>>> bool(jnp.abs(filled - X).max() < 1)
True
"""

from mvjax._src.models.impute.model import Imputer, fit, from_moments, transform

__all__ = ["Imputer", "fit", "from_moments", "transform"]
