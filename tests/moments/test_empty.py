"""The moments of no rows, and running statistics that start from them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax
from support import IRIS, SPECIES, close

from mvjax import moments

BATCHES, LABELS = IRIS.reshape(5, 30, 4), SPECIES.reshape(5, 30)  # classes arrive, and leave


def layout(tree):
    return jax.tree.structure(tree), [jax.typeof(leaf) for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize(
    ("dtype", "classes"),
    [
        (float, {}),
        (jnp.bfloat16, {}),
        (np.int32, {"n_classes": 1}),
        (np.float32, {"n_classes": 3}),
        (np.float16, {"n_classes": 3, "pooled": True}),
    ],
)
def test_it_has_the_layout_of_the_moments_of_rows(dtype, classes, diagonal):
    of_rows = functools.partial(moments.by_class, y=SPECIES) if classes else moments.compute
    shapes = jax.eval_shape(lambda: of_rows(IRIS.astype(dtype), diagonal=diagonal, **classes))
    nothing = moments.empty(4, dtype=dtype, diagonal=diagonal, **classes)
    assert layout(nothing) == layout(jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes))
    assert not any(np.any(a) for a in jax.tree.leaves(nothing.replace(fault=nothing.status)))


@pytest.mark.parametrize(
    "rows",
    [IRIS, IRIS + 1e4, IRIS * 1e-22, np.full((150, 4), 1e30)],
    ids=["iris", "far", "faint", "huge"],
)
def test_merging_it_changes_no_bit(rows):
    some = moments.by_class(rows.astype(np.float32), SPECIES, 4)
    nothing = moments.empty(4, n_classes=4, dtype=np.float32)
    for both in some.merge(nothing), moments.scale(nothing, 0.9).merge(some):
        jax.tree.map(np.testing.assert_array_equal, both, some)


def test_a_state_is_traced_once_and_can_be_donated():
    traces = []

    @functools.partial(jax.jit, donate_argnums=0)
    def step(seen, rows):
        traces.append(rows)
        return seen.merge(moments.compute(rows))

    seen = functools.reduce(step, BATCHES, moments.empty(4))
    assert len(traces) == 1
    close(seen.covariance(), np.cov(IRIS.T, ddof=0))


def test_names_come_from_the_first_frame_or_are_given_and_then_checked():
    frame = pd.DataFrame(IRIS, columns=list("abcd"))
    some, named = moments.compute(frame), moments.empty(4, feature_names=frame.columns)
    assert moments.empty(4).merge(some).feature_names == tuple("abcd")
    seen, _ = lax.scan(lambda seen, _: (moments.scale(seen, 0.5).merge(some), None), named, None, 2)
    assert (seen.feature_names, seen.weight) == (tuple("abcd"), 225)
    with pytest.raises(ValueError, match="Column 0"):
        named.merge(moments.compute(frame[list("dcba")]))


def test_forgetting_has_the_derivatives_of_weighted_sums():
    def ours(X, w, decay):
        def step(seen, batch):
            rows, labels, weights = batch
            new = moments.by_class(rows, labels, 3, weights=weights)
            return moments.scale(seen, decay).merge(new), None

        seen = moments.total(lax.scan(step, moments.empty(4, n_classes=3), (X, LABELS, w))[0])
        return jnp.sin(seen.mean).sum() + jnp.sin(seen.covariance()).sum()

    def plain(X, w, decay):
        X, w = X.reshape(150, 4), (w * decay ** np.arange(4.0, -1, -1)[:, None]).ravel()
        u = X - (w @ X / w.sum())[None]
        return jnp.sin(w @ X / w.sum()).sum() + jnp.sin((w[:, None] * u).T @ u / w.sum()).sum()

    w = np.where(np.arange(150) < 40, 0.0, 1.5).reshape(5, 30)  # the first batch is all padding
    found, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1, 2)))(BATCHES, w, 0.7) for f in (ours, plain)
    )
    jax.tree.map(close, found, expected)


def test_a_class_that_fades_away_leaves_the_others_sound():
    X = IRIS.astype(np.float32)
    first, later = (moments.by_class(X, SPECIES, 4, weights=k <= SPECIES) for k in (0, 1))

    def step(seen, _):
        return moments.scale(seen, 0.9).merge(later), seen.status

    seen, statuses = lax.scan(step, first, None, 1200)
    assert not statuses.any()
    close(seen.covariance()[1], np.cov(IRIS[50:100].T, ddof=0), 1e-5)


@pytest.mark.parametrize("value", [np.inf, np.nan, 1e200])
def test_a_faulty_batch_that_is_swapped_for_it_leaves_no_trace(value):
    nothing = moments.empty(4)

    def step(seen, rows):
        batch = moments.compute(rows)
        batch = jax.tree.map(functools.partial(jnp.where, batch.status == 0), batch, nothing)
        return seen.merge(batch), None

    def variance(batches):
        return lax.scan(step, nothing, batches)[0].variance().sum()

    spoiled, others = BATCHES.copy(), np.delete(BATCHES, 2, 0)
    spoiled[2, 7, 1] = value
    found, gradient = jax.value_and_grad(variance)(spoiled)
    close(found, others.var((0, 1)).sum())
    close(np.delete(gradient, 2, 0), 2 * (others - others.mean((0, 1))) / 120)


@pytest.mark.parametrize(
    ("d", "options", "message"),
    [
        (0, {}, "d must be"),
        (4, {"n_classes": 0}, "n_classes must be"),
        (4, {"pooled": True}, "give n_classes"),
        (4, {"feature_names": ["a"]}, "4 columns"),
        (4, {"dtype": complex}, "Complex"),
        (10**6, {}, "The scatter would need"),
    ],
)
def test_bad_options_raise(d, options, message):
    with pytest.raises(ValueError, match=message):
        moments.empty(d, **options)
