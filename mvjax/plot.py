"""Pictures of fitted models. They need Matplotlib, which the ``plot`` extra installs.

Each function draws on ``ax``, or else on the current axis, and returns it. A class has the same
colour in all of them, so they can be laid over one another. Each class has a label, which
``ax.legend()`` shows: its entry in ``classes``, a wrapper's ``classes_``, or its number.
"""

from mvjax._src.plot import colour, decision_regions, ellipses, feature_effects, fisher_projection

__all__ = ["colour", "decision_regions", "ellipses", "feature_effects", "fisher_projection"]
