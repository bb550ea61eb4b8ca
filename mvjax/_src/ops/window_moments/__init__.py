"""The moments of many windows at once, by one product for each.

Rows of different windows never meet in a product, not even times zero, so NaN stays in its own.
"""

from mvjax._src.ops.runtime.dispatch import Pass
from mvjax._src.ops.window_moments import reference, xla
from mvjax._src.ops.window_moments.reference import Series, WindowMoments, Windows

__all__ = ["Series", "WindowMoments", "Windows", "window_moments"]

window_moments = Pass("window_moments", reference.run, xla.run)
