"""The fitting kernel: interpreted, lowered, its rounding emulated, and run on a card, if any."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support import blobs, class_parameters, close, log_posterior

import mvjax as mv
from benchmarks.h100_kernels import faults
from mvjax._src.core.options import Choice, pinned, target_chip
from mvjax._src.linalg import rank
from mvjax._src.ops.class_sums import Preconditioner, SumsAbout, class_sums, reference
from mvjax._src.ops.class_sums.hopper import KERNEL, Config, even_bounds
from mvjax._src.ops.class_sums.hopper_tiles import GROUP, SQUARE_AND_CROSS, TILE, split
from mvjax._src.ops.runtime import hopper
from mvjax._src.ops.runtime.batch import Batch

needs_pallas = pytest.mark.skipif(
    jax.__version_info__ < hopper.MIN_JAX, reason=f"needs JAX {hopper.MIN_JAX} or later"
)
needs_hopper = pytest.mark.skipif(not hopper.runs_on(target_chip()), reason="needs a Hopper GPU")

EPS = float(np.finfo(np.float32).eps)
SUMS = 8 * EPS  # of the largest entry, for sums and covariances
MODELS = 1e-5  # likewise, for what is solved from them


@contextlib.contextmanager
def interpreted(config=Config(workers=2)):  # noqa: B008
    """Fit by the kernel in Pallas's interpreter, and check that it ran and had no race."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    gpu_callbacks.reset_gpu_interpret_mode_state()
    config = config._replace(interpret=InterpretGPUParams(detect_races=True))
    with jax.default_device(jax.devices("cpu")[0]), pinned(Choice("class_sums", "mosaic", config)):
        yield
    jax.effects_barrier()
    assert not gpu_callbacks.get_races().races_found


@pytest.fixture(
    params=[
        pytest.param("interpreter", marks=needs_pallas),
        pytest.param("hopper", marks=needs_hopper),
    ]
)
def kernel(request):
    """A context in which fits use the kernel."""
    if request.param == "interpreter":
        return interpreted
    return lambda config=KERNEL.configs[0]: pinned(Choice("class_sums", "mosaic", config))


def whole_weights(n):
    return np.random.default_rng(1).integers(0, 4, n).astype(np.float32)


def with_nan_where_unweighted(array, weights):
    array = array.copy()
    array[weights == 0] = np.nan
    return array


def copies(weights, *arrays):
    return [np.repeat(a, weights.astype(int), 0) for a in arrays]


def problem(n, d, k=1, t=0, weighted=False, pooled=False):
    """Operands and rows for the pass, with centres near the rows and far from zero."""
    rng = np.random.default_rng([n, d, k, t])
    labels = rng.integers(k, size=n, dtype=np.int32)
    centres = np.float32(100 + 10 * rng.standard_normal((k, d + t)))
    rows = centres[labels] + np.float32(0.5) + rng.standard_normal((n, d + t), np.float32)
    weights = whole_weights(n) / np.float32(3) if weighted else None
    rows = with_nan_where_unweighted(rows, weights) if weighted else rows
    batch = Batch(rows[:, :d], labels if k > 1 else None, weights, rows[:, d:] if t else None)
    return SumsAbout(centres=centres, pooled=pooled), batch


def check_sums(context, arguments):
    with context:
        actual = jax.device_get(jax.jit(class_sums)(*arguments))
    doubles = jax.tree.map(lambda a: a.astype(float) if a.dtype.kind == "f" else a, arguments)
    for found, expected in zip(actual, jax.jit(reference.run)(*doubles), strict=True):
        assert found.dtype == np.float32
        close(found, expected, SUMS)


class TestPublicFunctions:
    def test_covariance_far_from_the_origin(self, kernel):
        X = blobs(197, 64, 1, dtype=np.float32)[0] + np.float32(1e4)
        with kernel(), jax.enable_x64(False):
            covariance = np.asarray(mv.covariance(X))
        close(covariance, np.cov(X.T, ddof=0, dtype=float), SUMS)

    def test_a_nan_in_a_weighted_row_is_reported(self, kernel):
        X, weights = blobs(70, 3, dtype=np.float32)[0], np.ones(70, np.float32)
        X[69, 1] = np.nan
        with kernel():
            assert np.isnan(jax.jit(mv.covariance)(X, weights=weights)).all()

    def test_fisher(self, kernel):
        X, y = blobs(131, 5, dtype=np.float32)
        with kernel():
            eigenvalues = np.asarray(mv.fisher.fit(X, y, 3).eigenvalues)
        close(eigenvalues, mv.fisher.fit(X.astype(float), y, 3).eigenvalues, MODELS)

    @pytest.mark.parametrize("kind", ["linear", "quadratic"])
    def test_weighted_discriminants(self, kernel, kind):
        (X, y), weights = blobs(131, 5, dtype=np.float32), whole_weights(131)
        with kernel():
            rows = with_nan_where_unweighted(X, weights)
            model = jax.block_until_ready(
                mv.discriminant.fit(rows, y, 3, kind=kind, weights=weights)
            )
        parameters = class_parameters(*copies(weights, X.astype(float), y), kind)
        close(mv.discriminant.predict_log_proba(model, X), log_posterior(X, *parameters), MODELS)

    def test_least_squares(self, kernel):
        rows = blobs(131, 9, 1, dtype=np.float32)[0]
        X, y = rows[:, :8], rows[:, 8]
        with kernel():
            model = jax.device_get(mv.regression.fit(X, y))
        expected = np.linalg.lstsq(np.c_[X, np.ones(131)], y.astype(float))[0]
        close(np.r_[model.coef, model.intercept], expected, MODELS)


class TestSums:
    @pytest.mark.parametrize(
        "arguments",
        [
            pytest.param(problem(1, 1), id="smallest"),
            pytest.param(problem(70, 128, t=2, weighted=True), id="widest, with targets"),
            pytest.param(problem(70, 67, k=16, pooled=True), id="two strips, pooled"),
            pytest.param(problem(9, 3, k=17, t=1, pooled=True), id="sorted, with empty classes"),
        ],
    )
    def test_against_float64(self, kernel, arguments):
        check_sums(kernel(), arguments)

    def test_a_run_of_more_than_one_group(self, kernel):
        check_sums(kernel(Config(stages=3, workers=1)), problem(GROUP * TILE + 1, 4))

    def test_runs_cover_the_rows_and_are_short(self):
        for n in (1, 65, 2**22 + 1, 2**31 - 2**17):
            bounds = even_bounds(n, 264)
            assert (bounds[0], bounds[-1]) == (0, n)
            assert 0 < np.diff(bounds).min() <= np.diff(bounds).max() <= GROUP**2 * TILE

    def test_what_is_declined(self):
        about, batch = problem(9, 4)
        preconditioner = Preconditioner(bases=np.eye(4)[None])
        assert KERNEL.supports(about, batch)
        assert not KERNEL.supports(about.replace(diagonal=True), batch)
        assert not KERNEL.supports(about.replace(preconditioner=preconditioner), batch)
        assert not KERNEL.supports(about, Batch(batch.X.astype(float)))
        for shape in [(0, 4), (9, 129), (9, 4, 257), (9, 124, 1, 5)]:
            assert not KERNEL.supports(*problem(*shape))


def lower_for_h100(function, *arguments, devices=1):
    h100 = jax.sharding.AbstractDevice("NVIDIA H100", None, "gpu")
    explicit = (jax.sharding.AxisType.Explicit,)
    mesh = jax.sharding.AbstractMesh((devices,), ("rows",), explicit, abstract_device=h100)

    def shape(a):
        is_split = devices > 1 and len(a) == len(jax.tree.leaves(arguments)[-1])
        sharding = NamedSharding(mesh, PartitionSpec("rows" if is_split else None))
        return jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding)

    with jax.sharding.use_abstract_mesh(mesh), mv.options(kernels="mosaic"):
        traced = jax.jit(function).trace(*jax.tree.map(shape, arguments))
        return traced.lower(lowering_platforms=("cuda",)).as_text()


@needs_pallas
class TestLowering:
    """Lowering checks layouts, copies and the shared-memory limit, which the interpreter skips."""

    def test_least_squares_reads_the_rows_in_place(self):
        _, batch = problem(2001, 64, t=1)
        with jax.enable_x64(False):
            lines = lower_for_h100(mv.regression.fit, batch.X, batch.targets).splitlines()
        (call,) = (line for line in lines if "@mosaic_gpu" in line)
        assert "(tensor<2001x64xf32>," in call

    def test_the_most_shared_memory(self):
        arguments = problem(1001, 128, k=16, weighted=True, pooled=True)
        deepest = max(KERNEL.configs, key=lambda config: config.stages)
        with pinned(Choice("class_sums", "mosaic", deepest)):
            assert "@mosaic_gpu" in lower_for_h100(class_sums, *arguments)

    def test_each_device_sums_its_own_rows(self):
        text = lower_for_h100(class_sums, *problem(1002, 20, k=3), devices=2)
        (call,) = (line for line in text.splitlines() if "@mosaic_gpu" in line)
        assert "(tensor<501x20xf32>," in call


def truncate(x, exponent):
    """Round towards zero, to a multiple of 2**exponent."""
    return np.ldexp(np.trunc(np.ldexp(x, -exponent)), exponent)


def matrix_unit(total, left, right):
    """total + leftᵀright for each tile, by a model of Hopper's matrix unit.

    It aligns 16 products and the total to the largest, cuts each to 25 bits, and the sum to 24.
    """
    for i in range(0, TILE, 16):
        products = left[:, i : i + 16, :, None] * right[:, i : i + 16, None]
        terms = np.concatenate([total[:, None], products], 1)
        largest = np.frexp(np.abs(terms).max(1, keepdims=True))[1]
        total = truncate(terms, largest - 25).sum(1)
        total = truncate(total, np.frexp(total)[1] - 24)
    return total


def emulated_tiles(u, products=SQUARE_AND_CROSS):
    pieces = [np.asarray(p).astype(float).reshape(-1, TILE, u.shape[1]) for p in split(u)]
    sums = np.zeros((2, len(u) // TILE, u.shape[1], u.shape[1]))
    for which, i, j in products:
        sums[which] = matrix_unit(sums[which], pieces[i], pieces[j])
    return np.float32(sums[0] + 2 * sums[1])


def in_turn(terms):
    return np.cumsum(terms, 0, dtype=np.float32)[-1]


def share_of_resolution(second, exact):
    """The largest error, in the units of its columns' variances, over what the rank rule allows."""
    second, scale = np.float64(second), np.sqrt(np.diag(exact))
    error = np.abs((second + second.T) / 2 - exact) / np.outer(scale, scale)
    return error.max() / rank.resolution(np.float32(scale))


def hard_columns(kind, n):
    rng = np.random.default_rng(0)
    X = {
        "normal": lambda: rng.standard_normal((n, 6)) * 10.0 ** np.arange(-6, 6, 2),
        "one-hot": lambda: np.eye(6)[rng.choice(6, n, p=[0.6, 0.2, 0.1, 0.06, 0.03, 0.01])],
        "periodic": lambda: np.eye(4)[np.arange(n) % 4] * rng.uniform(1, 2, 4),
    }[kind]()
    return jnp.asarray(X - X[:999].mean(0), jnp.float32)


@pytest.mark.rounding
class TestEmulatedRounding:
    """The interpreter rounds as a CPU does. These tests round as a matrix unit does."""

    @pytest.mark.parametrize("kind", ["normal", "one-hot", "periodic"])
    def test_the_longest_run_stays_well_inside_the_resolution(self, kind):
        # More rows make more runs, not longer ones.
        u = hard_columns(kind, GROUP**2 * TILE)
        groups = emulated_tiles(u).reshape(GROUP, GROUP, *u.shape[1:] * 2)
        exact = np.float64(u).T @ np.float64(u)
        assert share_of_resolution(in_turn(in_turn(groups.swapaxes(0, 1))), exact) < 1 / 3

    def test_the_same_run_would_drift_without_groups(self):
        u = hard_columns("periodic", GROUP**2 * TILE)
        assert share_of_resolution(in_turn(emulated_tiles(u)), np.float64(u).T @ np.float64(u)) > 1

    def test_the_centres_are_looked_up_exactly(self):
        centres = hard_columns("normal", 16)
        pieces = [np.asarray(p).astype(float) for p in split(centres, rounded=False)]
        table = np.concatenate([*pieces[::-1], np.zeros((16, 6))])
        found = matrix_unit(np.zeros((1, 16, 6)), np.tile(np.eye(16), (1, 4, 1)), table[None])
        np.testing.assert_array_equal(found[0], centres)


@needs_hopper
@pytest.mark.parametrize("config", KERNEL.configs, ids=str)
class TestOnHopper:
    @pytest.mark.parametrize("kind", ["normal", "one-hot", "periodic"])
    def test_millions_of_rows_do_not_drift(self, kind, config):
        X = hard_columns(kind, 2**25 + 3)
        with pinned(Choice("class_sums", "mosaic", config)):
            covariance = mv.covariance(X)
        assert share_of_resolution(covariance, np.cov(np.float64(X).T, ddof=0)) < 1 / 2

    @pytest.mark.parametrize("d", [64, 128])
    @pytest.mark.parametrize("options", [{"t": 1}, {"k": 5}, {"k": 5, "pooled": True}], ids=str)
    def test_a_full_card(self, d, options, config):
        arguments = problem(200_003, d, weighted=True, **options)
        check_sums(pinned(Choice("class_sums", "mosaic", config)), arguments)


def test_the_compile_check_reads_the_assemblers_report():
    clean = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    serialised = "Potential Performance Loss: wgmma.mma_async instructions are serialized due to"
    assert faults(clean, 9.9, is_assembled=True) == []
    assert faults("", 1, is_assembled=False) == []
    for report, seconds in [("640 bytes spill", 1), (clean + serialised, 1), ("", 1), (clean, 10)]:
        assert len(faults(report, seconds, is_assembled=True)) == 1
