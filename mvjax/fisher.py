"""Fisher's projection: the directions along which classes lie furthest apart for their variance.

>>> projection = mv.fisher.fit(X, y, 3)
>>> mv.fisher.transform(projection, X).shape
(150, 2)
"""

from mvjax._src.models.fisher import (
    Fisher,
    criterion,
    fit,
    from_moments,
    scatter_matrices,
    transform,
)

__all__ = ["Fisher", "criterion", "fit", "from_moments", "scatter_matrices", "transform"]
