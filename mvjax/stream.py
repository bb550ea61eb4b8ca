"""Rows that do not fit in memory: summarise them, or score them, a chunk at a time.

>>> moments = mv.stream.reduce(mv.moments.by_class, (X, y), n_classes=3)
>>> model = mv.discriminant.from_moments(moments)
>>> mv.stream.apply(mv.discriminant.predict, model, X).shape
(150,)
"""

from mvjax._src.io.stream import apply, reduce

__all__ = ["apply", "reduce"]
