"""Groups and windows against plain sums in float64, and against pandas."""

import functools
import re

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from support import IRIS, SPECIES, WEIGHTS, check_derivatives, close, for_gpu

import mvjax as mv
from mvjax import Status
from mvjax.moments import by_group, rolling, running

ROW = np.arange(150)
GROUPS = np.random.default_rng(0).choice([0, 1, 2, 4], 150, p=[0.7, 0.2, 0.08, 0.02])  # 3 is empty
AGE = ROW[:, None] - ROW[None]

# Each call, and the share that each of its members has in each row.
CALLS = {
    "groups": (lambda X, **o: by_group(X, GROUPS, 6, **o), np.arange(6)[:, None] == GROUPS),
    "short windows": (functools.partial(rolling, window=5), ((AGE >= 0) & (AGE < 5))[4:]),
    "long windows": (functools.partial(rolling, window=70), ((AGE >= 0) & (AGE < 70))[69:]),
    "running": (functools.partial(running, decay=0.9), (AGE >= 0) * 0.9 ** np.abs(AGE)),
}
each_call = pytest.mark.parametrize(("call", "shares"), CALLS.values(), ids=CALLS)


def agrees(stack, X, weights, tol=1e-10):
    """Each member against its weighted rows, in units of its own deviations."""
    for i, w in enumerate(weights):
        rows, w = X[w != 0].astype(float), w[w != 0].astype(float)
        assert stack.count[i] == len(w)
        np.testing.assert_allclose(stack.weight[i], w.sum(), rtol=tol)
        mean = rows[0] + np.average(rows - rows[0], 0, w) if len(w) else np.zeros(X.shape[1])
        scatter = (w * (rows - mean).T) @ (rows - mean)
        spread = np.sqrt(np.diag(scatter))
        eps = np.finfo(stack.mean.dtype).eps
        room = eps * np.abs(mean) + tol * spread / np.sqrt(w.sum() or 1)
        assert (np.abs(stack.mean[i] - mean) <= room).all(), i
        expected, room = scatter, tol * np.outer(spread, spread)
        if stack.diagonal:
            expected, room = np.diag(expected), np.diag(room)
        assert (np.abs(stack.scatter[i] - expected) <= room).all(), i


def members(stack, chosen):
    return jax.tree.map(lambda a: np.asarray(a)[chosen], stack)


@each_call
@pytest.mark.parametrize("diagonal", [False, True])
def test_a_stack_is_what_vmap_gives(call, shares, diagonal):
    stack = call(IRIS, weights=WEIGHTS, diagonal=diagonal)
    agrees(jax.device_get(stack), IRIS, shares * WEIGHTS)
    assert not stack.status.any()
    each = jax.vmap(lambda w: mv.moments.compute(IRIS, weights=w, diagonal=diagonal))
    chex.assert_trees_all_equal_shapes_and_dtypes(stack, jax.eval_shape(each, shares * WEIGHTS))


@each_call
@pytest.mark.rounding
def test_float32_keeps_its_digits_at_an_offset_and_after_a_spike(call, shares):
    X = (IRIS * [1, 1e-4, 1e4, 0] + [1e6, 1, 0, 0.1]).astype(np.float32)
    X[20, :3] = 1e12
    stack = jax.device_get(call(X))
    assert stack.scatter.dtype == np.float32
    assert not stack.status.any()
    agrees(stack, X, shares * 1.0, 5e-6)


@each_call
@pytest.mark.parametrize(
    ("value", "weight", "status"),
    [
        (np.nan, 1, Status.NOT_FINITE),
        (np.inf, 1, Status.NOT_FINITE),
        (1e200, 1, Status.OVERFLOW),
        (1, -1, Status.BAD_WEIGHT),
        (1, np.nan, Status.BAD_WEIGHT),
        (1, 1e300, Status.LARGE_WEIGHTS),
        (np.nan, 0, Status.OK),
    ],
)
def test_a_fault_reaches_only_the_members_that_hold_it(call, shares, value, weight, status):
    for row in 1, 60, 149:
        X, w = IRIS.copy(), WEIGHTS + 1
        X[row, 2], w[row] = value, weight
        stack, holds = call(X, weights=w, diagonal=False), (shares[:, row] != 0) & (weight != 0)
        np.testing.assert_array_equal(stack.status, holds * status)
        agrees(members(stack, ~holds), X, np.where(shares != 0, shares * w, 0)[~holds])
        if status in (Status.NOT_FINITE, Status.OVERFLOW) and holds.any():
            with pytest.raises(ValueError, match=rf"Model \[{holds.argmax()}\].*column 2"):
                mv.check(stack)


@each_call
def test_derivatives(call, shares):
    def summary(X, w):
        stack = call(X, weights=w)
        return stack.scatter.sum(1) + stack.mean * stack.weight[:, None]

    check_derivatives(summary, IRIS, WEIGHTS + 1)


def test_the_decay_has_a_derivative():
    def covariance(decay):
        return running(IRIS, decay=decay, weighting="reliability", step=7).covariance()

    check_derivatives(covariance, 0.9)


@pytest.mark.parametrize(("window", "step"), [(1, 1), (150, 1), (97, 3), (64, 21), (10, 400)])
def test_rolling_equals_pandas(window, step):
    expected = pd.DataFrame(IRIS).rolling(window).cov(ddof=0).to_numpy().reshape(-1, 4, 4)
    found = rolling(IRIS, window, step=step).covariance()
    np.testing.assert_allclose(found, expected[window - 1 :: step], atol=1e-11)


def test_long_series_are_merged_in_lines():
    X = np.cumsum(np.random.default_rng(0).standard_normal((3000, 2)), 0)
    frame = pd.DataFrame(X)
    close(
        rolling(X, 2200).covariance(1),
        frame.rolling(2200).cov().to_numpy().reshape(-1, 2, 2)[2199:],
    )
    for decay in 1.0, 0.99, 0.3:
        window = frame.expanding() if decay == 1 else frame.ewm(alpha=1 - decay)
        found = running(X, decay=decay, weighting="reliability", step=3)
        close(found.covariance(ddof=1), window.cov().to_numpy().reshape(-1, 2, 2)[::3])
        np.testing.assert_array_equal(found.count, np.arange(1, 3001, 3))


def test_a_long_series_keeps_its_digits_and_its_faults_apart():
    X = (1e4 + np.random.default_rng(0).standard_normal((20_000, 2))).astype(np.float32)
    X[19_000, 1] = np.nan
    chosen = np.array([1, 255, 256, 4095, 4096, 12_345, 18_999])
    ages = chosen[:, None] - np.arange(len(X))
    for decay in 1.0, 1 - 2**-10:
        stack = running(X, decay=decay)
        agrees(members(stack, chosen), X, (ages >= 0) * decay ** np.abs(ages), tol=3e-6)
        assert np.flatnonzero(stack.status).tolist() == list(range(19_000, 20_000))


@pytest.mark.parametrize("call", [running, functools.partial(rolling, window=50_000)])
def test_a_gpu_takes_few_steps_through_a_long_series(call):
    text = for_gpu(call, jax.ShapeDtypeStruct((100_000, 32), np.float32))
    steps = re.findall(r"cond \{\s+%\w+ = stablehlo.constant dense<(\d+)>", text)
    assert len(steps) == text.count("stablehlo.while") == 2
    assert sum(map(int, steps)) <= 25


def test_reliability_passes_over_rows_with_no_weight_as_pandas_does():
    X = np.where(WEIGHTS[:, None] == 0, np.nan, IRIS)
    found = running(X, decay=0.8, weighting="reliability", weights=1e200 * (WEIGHTS != 0))
    close(found.covariance(1), pd.DataFrame(X).ewm(alpha=0.2).cov().to_numpy().reshape(-1, 4, 4))


def test_reliability_reports_weights_that_have_faded_too_far_to_square():
    found = running(IRIS, decay=0.01, weighting="reliability", weights=1.0 * (ROW < 10))
    sound = np.asarray(found.status) == 0
    assert sound[:70].all()
    assert (found.status[90:] == Status.SMALL_WEIGHTS).all()
    covariances = np.asarray(found.covariance(1))[sound][9:]
    close(covariances, np.broadcast_to(covariances[0], covariances.shape))


@pytest.mark.rounding
@pytest.mark.usefixtures("_each_form")
def test_a_huge_group_among_tiny_ones_does_not_drift():
    rng = np.random.default_rng(0)
    groups = np.where(rng.random(400_000) < 0.9, 7, rng.integers(0, 50_000, 400_000))
    X = np.stack([rng.random(len(groups)) < 0.3, 1e4 + rng.random(len(groups))], 1, dtype="f4")
    X[np.flatnonzero(groups == 7)[0], 1] = -9e5
    w = np.full(len(X), 0.1, np.float32)
    stack = by_group(X, groups, 50_000, weights=w)
    agrees(members(stack, slice(5, 9)), X, (np.arange(5, 9)[:, None] == groups) * w, 5e-6)


def test_integers_that_floats_cannot_tell_apart_are_reported():
    X = np.stack([ROW, np.where(GROUPS == 1, 2**30 + ROW, ROW)], 1).astype(np.int32)
    with jax.enable_x64(False):
        found = by_group(X, GROUPS, 6)
    np.testing.assert_array_equal(found.status, (np.arange(6) == 1) * Status.LARGE_INTEGERS)


@pytest.mark.usefixtures("_each_form")
def test_a_row_in_no_group_spoils_all_unless_it_has_no_weight():
    groups = np.where(ROW == 3, -1, GROUPS)
    assert (by_group(IRIS, groups, 6, weights=WEIGHTS + 1).status == Status.BAD_LABEL).all()
    assert not by_group(IRIS, groups, 6, weights=1.0 * (ROW != 3)).status.any()


@pytest.mark.rounding
@pytest.mark.parametrize("gap", [0, 250, 270, 500])
def test_reliability_keeps_the_freedom_of_a_faded_row(gap):
    X, w = np.full((502, 1), np.nan, np.float32), np.zeros(502, np.float32)
    X[[0, gap + 1], 0], w[[0, gap + 1]] = [3, 7], 1
    found = running(X, decay=0.94, weighting="reliability", weights=w)
    last = jax.tree.map(lambda a: a[gap + 1], found)
    close(last.variance(ddof=1), [8.0], 1e-4)
    close(mv.gaussian.from_moments(last, ddof=1).covariance, [[8.0]], 1e-4)


@pytest.mark.parametrize("decay", [-0.5, 1.01, 5.0, np.nan])
def test_a_bad_decay_is_a_bad_weight(decay):
    assert (
        running(IRIS, decay=decay, weights=WEIGHTS, diagonal=False).status == Status.BAD_WEIGHT
    ).all()


def test_groups_stream_and_shard():
    X = np.where(np.flatnonzero(GROUPS == 2)[0] == ROW[:, None], np.nan, IRIS)[:148]
    groups, sound = GROUPS[:148], np.arange(6) != 2
    streamed = mv.stream.reduce(
        by_group, [(X[:74], groups[:74]), (X[74:], groups[74:])], n_groups=6
    )
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Explicit,))
    split = jax.device_put((X, groups), jax.NamedSharding(mesh, jax.P("rows")))
    for stack in streamed, by_group(*split, 6):
        np.testing.assert_array_equal(stack.status, ~sound * Status.NOT_FINITE)
        agrees(members(stack, sound), X, (np.arange(6)[:, None] == groups)[sound])
    close(rolling(split[0], 40).covariance(), rolling(X, 40).covariance())
    normals = jax.vmap(mv.gaussian.from_moments)(streamed)
    scores = functools.partial(mv.per_group, mv.gaussian.logpdf, jax.device_get(normals))
    close(scores(*split), scores(X, groups))


def test_bad_shapes_and_sizes_are_refused():
    with pytest.raises(ValueError, match="window must be a whole number from 1 to 150"):
        rolling(IRIS, 151)
    with pytest.raises(ValueError, match="groups must hold one value a row"):
        by_group(IRIS, np.eye(3)[SPECIES], 3)
    with pytest.raises(ValueError, match="weighting must be one of"):
        running(IRIS, weighting="precision")
    with mv.options(max_entries=1000):
        for call in functools.partial(rolling, window=5), running:
            with pytest.raises(ValueError, match="step"):
                call(IRIS)
        with pytest.raises(ValueError, match="fewer groups"):
            by_group(IRIS, GROUPS, 100)


def test_a_regression_for_each_group():
    stack = by_group(IRIS, SPECIES, 3)
    fits = jax.vmap(functools.partial(mv.regression.from_moments, n_targets=1))(stack)
    predicted = mv.per_group(mv.regression.predict, fits, IRIS[:, :3], SPECIES)
    for k in range(3):
        design = np.column_stack([np.ones(50), IRIS[k == SPECIES, :3]])
        expected = design @ np.linalg.lstsq(design, IRIS[k == SPECIES, 3])[0]
        close(np.asarray(predicted).reshape(-1)[k == SPECIES], expected)
