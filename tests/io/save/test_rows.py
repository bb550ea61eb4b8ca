"""What is saved or pickled of a low-rank model depends on its moments, and not on its rows."""

import copy
import io
import pickle

import jax
import numpy as np
import pytest
from support import TESTS, class_parameters, close

import mvjax as mv
from mvjax import discriminant, gaussian
from mvjax import estimators as E

pytestmark = pytest.mark.filterwarnings("ignore:There is zero variance")

RNG = np.random.default_rng(0)
X, NEW = RNG.standard_normal((2, 24, 96))
y = np.arange(24) % 3
WEIGHTS = RNG.integers(0, 4, 24).astype(float)


def twin_of(rows, weights):
    """Other rows, which give each class the same mean and scatter."""
    rng, twin = np.random.default_rng(1), rows + 1
    for k in range(3):
        own = (y == k) & (weights > 0)
        root, mean = np.sqrt(weights[own])[:, None], np.average(rows[own], 0, weights[own])
        across = np.linalg.qr(np.c_[root, rng.standard_normal((len(root), len(root) - 1))])[0][
            :, 1:
        ]
        turn = np.linalg.qr(rng.standard_normal((len(root) - 1,) * 2))[0]
        twin[own] = mean + across @ turn @ across.T @ (root * (rows[own] - mean)) / root
    return twin


def saved(model):
    file = io.BytesIO()
    mv.save(file, model)
    return file.getvalue()


def in_file(model):
    with np.load(io.BytesIO(saved(model))) as arrays:
        return [a for a in arrays.values() if a.dtype.kind in "fi"]


def in_pickle(model):
    """The arrays as the pickler is given them, whatever unpickling would make of them."""
    found = []

    class Collector(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, np.ndarray | jax.Array):
                found.append(np.asarray(value))
                return len(found)
            return None

    Collector(io.BytesIO()).dump(model)
    return found


def both_ways(model):
    return mv.load(io.BytesIO(saved(model))), pickle.loads(pickle.dumps(model))


def classifier(**options):
    return lambda X, w: discriminant.fit(X, y, 3, weights=w, **options)


FITS = {
    "normal": lambda X, w: gaussian.fit(X, weights=w, ridge=0.1),
    "linear": classifier(kind="linear", shrinkage=0.2),
    "quadratic": classifier(shrinkage=0.2, pooling=0.3),
    "diagonal target": classifier(shrinkage=0.2, target="diagonal"),
    "stack": lambda X, w: jax.vmap(classifier(ridge=0.5), (0, None), -1)(np.stack([X, 2 * X]), w),
    "LDA": lambda X, w: E.LinearDiscriminantAnalysis().fit(X, y, w),
    "QDA": lambda X, w: E.QuadraticDiscriminantAnalysis(reg_param=0.1).fit(X, y, w),
}


@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize("rows", [X, np.eye(24, 96)], ids=["normal", "tied axes"])
def test_rows_with_the_same_moments_leave_the_same_arrays(name, rows):
    weights = WEIGHTS if rows is X else np.ones(24)
    if rows is not X:  # so that every column varies, in every class
        rows = rows + np.sin(np.arange(24))[:, None] * ("target" in name)
        rows = np.tile(rows[:, :24], 4)
    models = [FITS[name](a, weights) for a in (rows, twin_of(rows, weights))]
    for arrays_of in in_file, in_pickle:
        for ours, theirs in zip(*map(arrays_of, models), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("name", FITS)
def test_saved_models_answer_as_they_did_and_then_keep_their_bits(name):
    def answer(model):
        if name == "stack":
            return jax.vmap(lambda m: discriminant.scores(m, NEW), -1)(model)
        if name == "normal":
            return gaussian.logpdf(model, NEW)
        return model.decision_function(NEW) if "DA" in name else discriminant.scores(model, NEW)

    model = FITS[name](X, WEIGHTS)
    close(answer(copy.deepcopy(model)), answer(model), 0)
    for again in both_ways(model):
        close(answer(again), answer(model))
        assert {a.tobytes() for a in in_file(again)} == {a.tobytes() for a in in_file(model)}


@pytest.mark.rounding
@pytest.mark.parametrize("kind", ["linear", "quadratic"])
@pytest.mark.parametrize("hardship", ["fill row", "far class", "smooth", "uneven columns"])
def test_nearly_singular_models_are_saved_with_their_accuracy(kind, hardship):
    rows, ridge = X.copy(), {"far class": 1e-4, "smooth": 1e-6}.get(hardship, 1e-3)
    if hardship == "fill row":
        rows[3] = -9999
    elif hardship == "far class":
        rows[::3] += 5000
    elif hardship == "uneven columns":  # in which a row's nearest mean is not its own
        rows *= np.logspace(-3, 3, 96)
    else:
        rows = X[:, :5] @ np.exp(-np.square(np.linspace(0, 4, 96) - np.arange(5)[:, None]))
    rows = rows.astype(np.float32)
    means, covariances, _ = class_parameters(rows.astype(float), y, kind, ridge=ridge)
    steps = rows[None] - means[:, None]
    exact = np.einsum("knd,kdn->nk", steps, np.linalg.solve(covariances, steps.mT))
    model = discriminant.fit(rows, y, 3, kind=kind, ridge=ridge)
    fitted, *others = (
        np.abs(np.asarray(discriminant.mahalanobis_sq(m, rows)) / exact - 1).max()
        for m in (model, *both_ways(model))
    )
    assert max(others) < max(2 * fitted, 1e-5)


@pytest.mark.parametrize(
    "wrapper",
    [
        E.LinearDiscriminantAnalysis(shrinkage=0.2),
        E.LinearDiscriminantAnalysis(shrinkage="auto"),
        E.GaussianDiscriminant(shrinkage=1.0),
    ],
    ids=["pooled", "auto", "quadratic"],
)
def test_a_wide_fit_goes_on_after_it_is_saved(wrapper):
    first = copy.copy(wrapper).fit(X, y, WEIGHTS)
    whole = copy.copy(wrapper).set_params(shrinkage=0.2)
    whole.fit(np.r_[X, NEW], np.r_[y, y], np.r_[WEIGHTS, np.ones(24)])
    for resumed in *both_ways(first), first:
        resumed.set_params(shrinkage=0.2).partial_fit(NEW, y)
        close(resumed.decision_function(X), whole.decision_function(X))
        close(resumed.moments_.count, whole.moments_.count)


def test_a_new_class_joins_a_wide_fit():
    wrapper = E.GaussianDiscriminant(ridge=0.5).fit(X, 2 * y).partial_fit(NEW, y)
    whole = E.GaussianDiscriminant(ridge=0.5).fit(np.r_[X, NEW], np.r_[2 * y, y])
    close(wrapper.decision_function(X), whole.decision_function(X))


def holds_a_row(arrays, rows):
    """Whether some array has a row that is parallel to one of ``rows``."""
    held = np.concatenate([a.reshape(-1, rows.shape[1]) for a in arrays if a.shape[-1:] == (64,)])
    lengths = np.outer(*(np.linalg.norm(a, axis=1) for a in (held, rows)))
    return (np.abs(held @ rows.T) > (1 - 1e-10) * lengths).any()


def test_old_files_and_faulty_models_lose_their_rows():
    rows, labels = np.sin(np.arange(6 * 64).reshape(6, 64) ** 2.0), np.arange(6) % 2

    def and_centred(rows):
        return np.r_[rows, rows - np.stack([rows[::2].mean(0), rows[1::2].mean(0)])[labels]]

    for path, secret in [
        (TESTS / "format-2/LinearDiscriminantAnalysis.npz", rows),
        (TESTS / "format-3/shrunk.npz", np.c_[rows[:, 1:], np.ones(6)]),
    ]:
        with np.load(path) as arrays:
            assert holds_a_row(arrays.values(), and_centred(secret))
        for arrays_of in in_file, in_pickle:
            assert not holds_a_row(arrays_of(mv.load(path)), and_centred(secret))
    faulty = discriminant.fit(rows, labels, 2, ridge=0.1, pooling=2.0)
    assert not holds_a_row(in_file(faulty), and_centred(rows))
    assert both_ways(faulty)[0].status == faulty.status != 0

    wrapper = mv.load(TESTS / "format-2/LinearDiscriminantAnalysis.npz")
    wrapper.set_params(shrinkage=0.2).partial_fit(rows[:, ::-1], wrapper.classes_[labels])
    whole = E.LinearDiscriminantAnalysis(shrinkage=0.2)
    close(wrapper.coef_, whole.fit(np.r_[rows, rows[:, ::-1]], np.r_[labels, labels]).coef_)
