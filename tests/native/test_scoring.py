"""Every build of the scoring kernel, against NumPy in extended precision."""

import jax
import numpy as np
import pytest
from scipy import special

from mvjax._src.linalg.structures import Diagonal, Full
from mvjax._src.native import calls
from mvjax._src.ops.affine import Affine
from mvjax._src.ops.affine import cpu as affine
from mvjax._src.ops.distances import Classes
from mvjax._src.ops.distances import cpu as distances
from mvjax._src.ops.runtime.outputs import Top

OUTPUTS = ["scores", "distances", "labels", "nearest", "log_proba", "proba", "log_total", "top"]
FLOATS = [np.float32, np.float64]

score = jax.jit(distances.run, static_argnums=2)


def draw_classes(rng, k, d, dtype, *, diagonal, shared, output="scores"):
    scales = rng.uniform(0.5, 2, (1 if shared else k, d)).astype(dtype)
    covariances = Diagonal(values=scales**-2, scales=scales)
    if not diagonal:
        below = np.tril(rng.normal(size=(len(scales), d, d)), -1) / np.sqrt(d)
        whiteners = (below + scales[..., None] * np.eye(d)).astype(dtype)
        covariances = Full(matrices=whiteners, whiteners=whiteners, log_dets=None, ranks=None)
    means, offsets = rng.normal(size=(k, d)).astype(dtype), rng.normal(size=k).astype(dtype)
    return Classes(means=means, covariances=covariances, offsets=offsets, output=output)


def exact_scores(classes, X):
    u = X.astype(np.longdouble) - classes.means[:, None]
    whiteners = classes.covariances.whitener_arrays()
    z = u * whiteners[:, None] if whiteners.ndim == 2 else u @ whiteners.mT
    return (classes.offsets - np.square(z).sum(2).T / 2).astype(float)


def check_output(found, scores, output, atol):
    """Labels may be wrong only between classes that ``atol`` cannot tell apart."""
    log_proba = special.log_softmax(scores, 1)
    if output == "labels":
        found = found, np.take_along_axis(scores, np.asarray(found)[:, None], 1)
    if output in ("labels", "nearest") or isinstance(output, Top):
        labels, values = (np.asarray(a).reshape(len(scores), -1) for a in found)
        assert (labels >= 0).all()
        assert (np.diff(np.sort(labels, 1)) > 0).all()
        ranked = -np.sort(-scores, 1)[:, : labels.shape[1]]
        np.testing.assert_allclose(np.take_along_axis(scores, labels, 1), ranked, 0, atol)
        expected = {"labels": ranked, "nearest": -2 * ranked}.get(output)
        expected = ranked - special.logsumexp(scores, 1)[:, None] if expected is None else expected
        return np.testing.assert_allclose(values, expected, 0, 2 * atol)
    expected = {
        "scores": scores,
        "distances": -2 * scores,
        "log_proba": log_proba,
        "proba": np.exp(log_proba),
        "log_total": special.logsumexp(scores, 1),
    }
    np.testing.assert_allclose(found, expected[output], 0, 2 * atol)


@pytest.mark.parametrize("seed", range(64))
def test_odd_sizes(build, seed):
    rng, dtype = np.random.default_rng(seed), FLOATS[seed // 32]
    n, d, k = (int(np.exp(rng.uniform(0, np.log(most)))) for most in (400, 300, 40))
    output = OUTPUTS[seed % 8]
    output = Top(int(rng.integers(min(k, 32))) + 1) if output == "top" else output
    form = {"diagonal": seed & 8, "shared": seed & 16, "output": output}
    classes, X = draw_classes(rng, k, d, dtype, **form), rng.normal(size=(n, d)).astype(dtype)
    scores = exact_scores(classes, X)
    atol = 16 * np.finfo(dtype).eps * max(np.abs(scores).max(), 1)
    check_output(score(classes, X, build), scores, output, atol)


@pytest.mark.parametrize("seed", range(20))
def test_affine_maps_of_every_type_of_row(build, seed):
    rng, dtype, rows = np.random.default_rng(seed), FLOATS[seed % 2], calls.ROW_TYPES[seed % 5]
    n, d, r = (int(np.exp(rng.uniform(0, np.log(most)))) for most in (300, 700, 70))
    X, output = rng.uniform(0, 200, (n, d)).astype(rows), ["values", "squared_norms"][seed // 10]
    if rows.kind == "f":
        X[rng.random(X.shape) < 0.2] = np.nan
    centre, matrix, offsets = (rng.normal(size=s).astype(dtype) for s in (d, (d, r), r))
    operands = Affine(
        centre=centre, matrix=matrix, offsets=offsets, output=output, skip_missing=True
    )
    found = jax.jit(affine.run, static_argnums=2)(operands, X, build)
    expected = np.nan_to_num(X.astype(np.longdouble) - centre) @ matrix + offsets
    expected = expected if output == "values" else np.square(expected).sum(1)
    assert found.dtype == (np.float64 if rows == np.float64 else dtype)
    assert (
        np.abs(np.asarray(found) - expected).max()
        < 32 * np.finfo(found.dtype).eps * np.abs(expected).max()
    )


@pytest.mark.parametrize("output", ["labels", "nearest", "log_proba", "distances"])
@pytest.mark.parametrize("diagonal", [False, True])
def test_close_classes_far_from_the_others_keep_their_digits(build, diagonal, output):
    rng = np.random.default_rng(0)
    classes = draw_classes(rng, 9, 11, np.float32, diagonal=diagonal, shared=True, output=output)
    for far in 30, 1e3, 1e5:
        means = classes.means + np.float32(far) * (np.arange(9) < 3)[:, None]
        moved, y = classes.replace(means=means), rng.integers(9, size=500)
        X = means[y] + rng.normal(size=(500, 11)).astype(np.float32)
        scores, found = exact_scores(moved, X), score(moved, X, build)
        if output in ("labels", "nearest"):
            check_output(found, scores, output, 1e-4)
        else:
            expected = -2 * scores if output == "distances" else special.log_softmax(scores, 1)
            np.testing.assert_allclose(found, expected, rtol=2e-5, atol=1e-4)


@pytest.mark.parametrize("output", [*OUTPUTS[:-1], Top(2)], ids=str)
@pytest.mark.parametrize("shared", [False, True])
def test_a_bad_row_spoils_itself_alone(build, shared, output):
    rng = np.random.default_rng(0)
    classes = draw_classes(rng, 5, 7, np.float32, diagonal=False, shared=shared, output=output)
    classes.means[0] += 1e4
    X, bad = rng.normal(size=(70, 7)).astype(np.float32), [0, 33, 69]
    spoilt = X.copy()
    spoilt[bad, [0, 6, 3]] = np.nan, np.inf, -np.inf
    for clean, found in zip(
        *(jax.tree.leaves(score(classes, a, build)) for a in (X, spoilt)), strict=True
    ):
        expected = np.array(clean)
        expected[bad] = -1 if expected.dtype.kind == "i" else np.nan
        np.testing.assert_array_equal(found, expected)


def test_ties_go_to_the_first_class_and_absent_ones_get_no_rank(build):
    intercepts = np.float32([-np.inf, 1, 2, -np.inf, 2])
    model = calls.Model(centre=np.zeros(1), slopes=np.zeros((5, 1)), intercepts=intercepts)
    log_proba, labels = calls.score(build, np.zeros((1, 1), "f"), model, "top", top=5)
    assert labels.tolist() == [[2, 4, 1, -1, -1]]
    np.testing.assert_allclose(log_proba[0], -np.sort(-special.log_softmax(intercepts)), 1e-6)


@pytest.mark.parametrize("dtype", FLOATS)
def test_small_posteriors_keep_their_digits(build, dtype):
    lead = np.linspace(0, -0.99 * np.log(np.finfo(dtype).tiny), 4001, dtype=dtype)[:, None]
    model = calls.Model(centre=np.zeros(1), slopes=np.c_[[0, -1]], intercepts=np.zeros(2, dtype))
    odds, eps = np.exp(-lead[:, 0].astype(np.longdouble)), np.finfo(dtype).eps
    proba, _ = calls.score(build, lead, model, "proba")
    assert np.abs(np.asarray(proba)[:, 1] / (odds / (1 + odds)) - 1).max() < 3 * eps
    log_total, _ = calls.score(build, lead, model, "log_total")
    assert np.abs(np.asarray(log_total)[:, 0] - np.log1p(odds)).max() < 2 * eps


@pytest.mark.parametrize("shared", [False, True])
def test_a_row_scores_alike_wherever_it_stands_and_whichever_thread_takes_it(build, shared):
    rng = np.random.default_rng(0)
    classes = draw_classes(rng, 6, 13, np.float32, diagonal=False, shared=shared)
    classes.means[:2] += 1e4
    X = classes.means[rng.integers(6, size=101)] + rng.normal(size=(101, 13)).astype(np.float32)
    many = score(classes, np.tile(X, (700, 1)), build)
    np.testing.assert_array_equal(many, np.tile(many[:101], (700, 1)))
    np.testing.assert_allclose(many[:101], exact_scores(classes, X), rtol=2e-5, atol=1e-4)


def test_no_rows(build):
    classes = draw_classes(np.random.default_rng(0), 3, 2, "f", diagonal=False, shared=True)
    assert score(classes, np.zeros((0, 2), "f"), build).shape == (0, 3)
