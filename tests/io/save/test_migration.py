"""Models that the first release fitted to singular data open, and answer as they did.

That release dropped columns in order. Its files keep that meaning, off the subspace too. They were
fitted to ``ROWS``, and ``answers.npz`` holds what that release gave for ``QUESTIONS``. Never write
them again.
"""

import jax
import numpy as np
import pytest
from support import IRIS, TESTS, close

import mvjax as mv
from mvjax import discriminant, fisher, gaussian, impute, regression

FOLDER = TESTS / "format-1-singular"
A, B, C, _ = np.round(10 * IRIS).T
ROWS = np.c_[A, np.full(150, 7.0), B, A + B, C]
# Rows on the subspace; then off it in the constant column, in the sum, and in a term of the sum.
NEW = np.concatenate([ROWS[::30] + step for step in [np.zeros(5), *3 * np.eye(5)[[1, 3, 0]]]])
GAPPY = np.where(np.arange(20)[:, None] // 4 == np.arange(5), np.nan, NEW)

CLASSIFIER = {
    "posteriors": lambda m: discriminant.predict_proba(m, NEW),
    "scores": lambda m: discriminant.scores(m, NEW),
    "distances": lambda m: discriminant.mahalanobis_sq(m, NEW),
    "gaps": lambda m: discriminant.predict_proba(m, GAPPY, missing="marginalize"),
}
NORMAL = {
    "density": lambda g: gaussian.logpdf(g, NEW),
    "distances": lambda g: gaussian.mahalanobis_sq(g, NEW),
    "whitened": lambda g: gaussian.whiten(g, NEW),
    "gaps": lambda g: gaussian.logpdf(g, GAPPY, missing="marginalize"),
    "samples": lambda g: gaussian.sample(jax.random.key(0), g, 4),
    "conditional": lambda g: gaussian.condition(g, [0], NEW[0, :1]).mean,
}
QUESTIONS = {
    "linear": CLASSIFIER,
    "quadratic": CLASSIFIER,
    "stack": {"posteriors": jax.vmap(CLASSIFIER["posteriors"])},
    "normal": NORMAL,
    "normals": {name: jax.vmap(NORMAL[name]) for name in ("density", "samples")},
    "EmpiricalCovariance": {
        "distances": lambda w: w.mahalanobis(NEW),
        "score": lambda w: w.score(NEW),
        "precision": lambda w: w.precision_,
    },
    "LinearDiscriminantAnalysis": {
        "posteriors": lambda w: w.predict_proba(NEW),
        "coordinates": lambda w: w.transform(NEW),
        "coef": lambda w: w.coef_,
    },
    "fisher": {"coordinates": lambda m: fisher.transform(m, NEW)},
    "regression": {
        "predictions": lambda m: regression.predict(m, NEW),
        "leverage": lambda m: regression.leverage(m, NEW),
        "interval": lambda m: np.stack(regression.interval(m, NEW)),
    },
    "imputer": {"filled": lambda m: impute.transform(m, GAPPY)},
}
CHANGED = {
    "imputer.filled": "The floor is now under every direction, and was under dropped columns.",
}


@pytest.mark.parametrize(
    ("name", "question"), [(name, question) for name in QUESTIONS for question in QUESTIONS[name]]
)
def test_answers_are_as_released(name, question, request):
    if reason := CHANGED.get(f"{name}.{question}"):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    with np.load(FOLDER / "answers.npz") as answers:
        expected = answers[f"{name}.{question}"]
    assert np.isfinite(expected).all()
    close(QUESTIONS[name][question](mv.load(FOLDER / f"{name}.npz")), expected)


@pytest.mark.parametrize(
    "name", ["linear", "quadratic", "stack", "normal", "normals", "regression"]
)
def test_rank_is_the_number_of_columns_kept(name):
    assert (np.asarray(mv.load(FOLDER / f"{name}.npz").rank) == 3).all()


def test_fishers_ranks():
    model = mv.load(FOLDER / "fisher.npz")
    assert (model.rank, model.within_rank) == (2, 3)
