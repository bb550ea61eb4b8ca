"""The recipes of docs/training.md do what the page says of them."""

import contextlib
import re
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, close


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The names that the page's code defines."""
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)
    names = {"__name__": "__main__"}
    with contextlib.chdir(tmp_path_factory.mktemp("training")):
        exec("\n".join(code), names)
    return types.SimpleNamespace(**names)


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, *eqx.filter((a, b), eqx.is_array))


@pytest.mark.parametrize("classes", [[0, 1, 2], [1, 4], [0, 1, 2, 3, 4]], ids=str)
def test_absent_classes_change_no_gradient(page, classes):
    is_real = np.isin(page.labels, classes)
    support, query, k = page.support[0], page.query[0], len(classes)

    def padded(log_temperature, weights):
        features = support @ weights, query @ weights
        return page.tempered_loss(log_temperature, *features, page.labels, is_real)

    def plain(log_temperature, weights):
        own = (support[is_real] @ weights).reshape(k, 4, 8)
        u = (own - own.mean(1, keepdims=True)).reshape(-1, 8)
        precision = jnp.linalg.inv(u.T @ u / len(u) + 0.1 * np.eye(8))
        steps = (query[is_real] @ weights)[:, None] - own.mean(1)[None]
        logits = -jnp.einsum("nki,ij,nkj->nk", steps, precision, steps) / 2
        log_proba = jax.nn.log_softmax(logits / jnp.exp(log_temperature))
        return -log_proba[np.arange(4 * k), np.arange(4 * k) // 4].mean()

    found, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1)))(1.5, page.weights) for f in (padded, plain)
    )
    assert all(np.isfinite(a).all() and np.any(a) for a in jax.tree.leaves(found))
    jax.tree.map(close, found, expected)


def test_the_state_holds_the_moments_of_the_features(page):
    model, _, _ = page.start
    _, state, _ = page.train(*page.start, page.pixels[:64], page.y[:64])
    seen = state.get(model.running)
    features = jax.vmap(model.network)(page.pixels[:64]).astype(jnp.bfloat16)
    features = np.asarray(features).astype(float)
    means = np.array([features[page.y[:64] == k].mean(0) for k in range(10)])
    u = features - means[page.y[:64]]
    assert seen.scatter.dtype == np.float32
    close(seen.mean, means, 1e-6)
    close(seen.scatter[0], u.T @ u, 1e-6)


def test_a_first_batch_that_lacks_classes_still_trains(page):
    rows = np.flatnonzero(page.y < 3)[:64]
    model, _, opt_state = page.train(*page.start, page.pixels[rows], page.y[rows])
    assert opt_state.last_finite
    assert not eqx.tree_equal(model.network, page.start[0].network)


def test_a_restored_checkpoint_answers_and_trains_as_the_run_does(page):
    (model, state, _), batch = page.run, (page.pixels[:64], page.y[:64])
    assert_same(eqx.filter_jit(model)(page.pixels[1500:], state)[0], page.log_proba)
    restored = page.model, page.state, page.opt_state
    assert_same(page.train(*restored, *batch), page.train(*page.run, *batch))


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_training_goes_on_after_a_batch_that_is_not_finite(page, value):
    spoiled = page.pixels[:64].copy()
    spoiled[3, 20] = value
    model, state, _ = after = page.train(*page.run, spoiled, page.y[:64])
    assert_same(model.network, page.run[0].network)
    close(*(s.get(model.running).covariance() for s in (state, page.run[1])), 1e-6)
    _, state, opt_state = page.train(*after, page.pixels[:64], page.y[:64])
    assert opt_state.last_finite
    assert state.get(model.running).status == 0
