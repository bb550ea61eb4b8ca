"""Naive Bayes for binary and categorical features.

>>> model = mv.discrete.fit_bernoulli([[1, 0], [0, 1]], [0, 1], 2, alpha=0.0)
>>> mv.discrete.predict_proba(model, [[1, 0], [0, 1]]).tolist()
[[1.0, 0.0], [0.0, 1.0]]
"""

from mvjax._src.models.discrete import (
    Counts,
    Discrete,
    count,
    fit_bernoulli,
    fit_categorical,
    from_counts,
    merge,
    predict,
    predict_log_proba,
    predict_proba,
    scores,
    top_k,
)

__all__ = [
    "Counts",
    "Discrete",
    "count",
    "fit_bernoulli",
    "fit_categorical",
    "from_counts",
    "merge",
    "predict",
    "predict_log_proba",
    "predict_proba",
    "scores",
    "top_k",
]
