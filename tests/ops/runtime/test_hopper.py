"""The scoring kernel: simulated, lowered, its rounding emulated, and run on a card, if any."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from support import close

import mvjax as mv
from mvjax import discriminant
from mvjax._src.core.options import Choice, pinned
from mvjax._src.linalg.halves import equilibrate, power_of_two_below, split_in_halves
from mvjax._src.linalg.structures import Full
from mvjax._src.ops.affine import Affine, affine
from mvjax._src.ops.distances import Classes, distances
from mvjax._src.ops.distances.hopper import MAX_DEVIATIONS
from mvjax._src.ops.linear_decisions import linear_decisions
from mvjax._src.ops.runtime import hopper
from mvjax._src.ops.runtime.hopper import scoring

KERNELS = {
    each.name: each.planner.kernel("mosaic") for each in (distances, linear_decisions, affine)
}
pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in matmul")
needs_kernel = pytest.mark.skipif(
    jax.__version_info__ < hopper.MIN_JAX, reason=f"needs JAX {hopper.MIN_JAX} or later"
)
needs_hopper = pytest.mark.skipif(
    not hopper.runs_on(jax.devices()[0].device_kind), reason="needs a Hopper GPU"
)

# Sixteen times float32's epsilon. One TF32 product misses it a hundredfold.
RTOL = 16 * float(np.finfo(np.float32).eps)


def by_kernel(number=0, **changes):
    """Pin every scoring pass to the kernel, in one of its configs."""
    return pinned(
        *(
            Choice(name, "mosaic", each.configs[number % len(each.configs)]._replace(**changes))
            for name, each in KERNELS.items()
        )
    )


@contextlib.contextmanager
def simulated(**changes):
    """Run the kernel in Pallas's interpreter, and fail if its last launch had a race."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    small = {"warpgroups": 2, "stages": 2, "blocks": 1} | changes
    with (
        jax.default_device(jax.devices("cpu")[0]),
        by_kernel(interpret=InterpretGPUParams(detect_races=True), **small),
    ):
        yield
        jax.effects_barrier()
    assert not gpu_callbacks.get_races().races_found


@pytest.fixture(params=["interpreter", pytest.param("hopper", marks=needs_hopper)])
def kernel(request):
    return simulated if request.param == "interpreter" else by_kernel


def problem(n, d, k, origin=0.0, spread=1.0):
    """Rows, means and whiteners in float32."""
    rng = np.random.default_rng([n, d, k])
    means = origin + spread * rng.standard_normal((k, d))
    X = means[rng.integers(k, size=n)] + rng.standard_normal((n, d))
    whiteners = np.eye(d) + np.tril(rng.standard_normal((k, d, d))) / (4 * np.sqrt(d))
    return tuple(a.astype(np.float32) for a in (X, means, whiteners))


def squared_distances(X, means, whiteners):
    """The reference, in float64."""
    X, means, whiteners = (np.asarray(a, np.float64) for a in (X, means, whiteners))
    whiteners = np.broadcast_to(whiteners, (len(means), *whiteners.shape[1:]))
    squares = [(((X - m) @ W.T) ** 2).sum(1) for m, W in zip(means, whiteners, strict=True)]
    return np.stack(squares, axis=1)


def classifier(kind, n, d, k, **options):
    """A model whose class 1 is empty, rows of which three are not finite, and float64 scores."""
    X, means, whiteners = problem(n, d, k, **options)
    covariances = np.linalg.inv(whiteners.mT @ whiteners)
    priors = np.float32(np.arange(k) != 1) / (k - 1)
    model = discriminant.from_parameters(
        means, covariances[0] if kind == "linear" else covariances, priors
    )
    whiteners = np.float64(model.structure.whiteners)
    log_scales = np.log(np.diagonal(whiteners, axis1=1, axis2=2) / np.sqrt(2 * np.pi)).sum(1)
    scores = log_scales - np.log(k - 1) - squared_distances(X, means, whiteners) / 2
    scores[:, 1] = -np.inf
    bad = [0, n // 2, n - 1]
    X[bad, [0, d // 2, d - 1]], scores[bad] = (np.nan, np.inf, -np.inf), np.nan
    return model, X, scores


def labels_of(scores):
    return np.where(np.isnan(scores[:, 0]), -1, scores.argmax(1))


def assert_posteriors(log_proba, scores):
    """A log posterior is a difference of scores, and has their absolute error."""
    size = np.abs(scores[np.isfinite(scores)]).max()
    expected = scores - special.logsumexp(scores, axis=1, keepdims=True)
    np.testing.assert_allclose(log_proba, expected, rtol=0, atol=RTOL * size)


@functools.partial(jax.jit, static_argnames="output")
def run_distances(X, means, whiteners, offsets=None, output="distances"):
    offsets = jnp.zeros_like(means[:, 0]) if offsets is None else offsets
    covariances = Full.from_whiteners(whiteners, whiteners)
    return distances(
        Classes(means=means, covariances=covariances, offsets=offsets, output=output), X
    )


@needs_kernel
class TestPublicFunctions:
    @pytest.mark.parametrize(
        ("shape", "x64"),
        [
            pytest.param((131, 37, 9), False, id="one group"),
            pytest.param((5, 128, 5), True, id="widest, in two groups"),
        ],
    )
    def test_quadratic_scores(self, kernel, shape, x64):
        with jax.enable_x64(x64):
            model, X, scores = classifier("quadratic", *shape, origin=1e4)
            with kernel():
                found = discriminant.scores(model, X)
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, scores, rtol=RTOL)

    @pytest.mark.parametrize(("kind", "k"), [("quadratic", 3), ("linear", 11), ("linear", 67)])
    def test_labels(self, kernel, kind, k):
        model, X, scores = classifier(kind, 131, 7, k)
        with kernel(blocks=2, warpgroups=1):
            found = discriminant.predict(model, X)
        assert found.dtype == np.int32
        np.testing.assert_array_equal(found, labels_of(scores))

    def test_posteriors(self, kernel):
        model, X, scores = classifier("linear", 453, 7, 3)  # enough rows to reuse each stage
        with kernel():
            assert_posteriors(discriminant.predict_log_proba(model, X), scores)
            proba = discriminant.predict_proba(model, X[:9])
        with np.errstate(divide="ignore"):
            assert_posteriors(np.log(proba), scores[:9])

    def test_linear_scores(self, kernel):
        model, X, scores = classifier("linear", 70, 33, 3)
        whiteners = model.structure.whiteners
        shared = squared_distances(np.where(np.isfinite(X), X, 0), np.zeros((1, 33)), whiteners)
        expected = scores + shared / 2 - np.float64(model.structure.log_normaliser)
        with kernel():
            close(discriminant.scores(model, X), expected, RTOL)

    @pytest.mark.parametrize(("n", "d"), [(1, 1), (70, 67)])
    def test_one_normal(self, kernel, n, d):
        X, means, (whitener,) = problem(n, d, 1, origin=1e4)
        normal = mv.gaussian.from_covariance(means[0], np.linalg.inv(whitener.T @ whitener))
        expected = squared_distances(X, means, normal.whitener[None])[:, 0]
        with kernel():
            np.testing.assert_allclose(mv.gaussian.mahalanobis_sq(normal, X), expected, rtol=RTOL)

    def test_far_linear_classes_take_the_exact_route(self, kernel):
        model, X, scores = classifier("linear", 70, 7, 3)
        means = model.means.at[2].add(1e5)
        far = discriminant.from_parameters(means, model.structure.matrices[0], np.ones(3, "f") / 3)
        scores = -squared_distances(X[1:9], means, far.structure.whiteners) / 2
        with kernel():
            discriminant.predict_log_proba(model, X[1:9])  # a launch, for the check on races
            found = discriminant.predict_log_proba(far, X[1:9])
        assert_posteriors(found[:, :2], scores[:, :2])


@needs_kernel
class TestHardModels:
    SHAPE = 20, 12, 3  # shared, so that most of these tests compile once between them

    def check(self, kernel, X, means, whiteners):
        with kernel():
            found = run_distances(X, means, whiteners)
        np.testing.assert_allclose(found, squared_distances(X, means, whiteners), rtol=RTOL)

    def test_features_in_any_units(self, kernel):
        X, means, whiteners = problem(*self.SHAPE)
        units = np.logspace(-12, 12, X.shape[1], dtype=np.float32)
        self.check(kernel, X * units, means * units, whiteners / units)

    def test_singular_whiteners(self, kernel):
        X, means, whiteners = problem(*self.SHAPE)
        whiteners[0, 4] = whiteners[0, :, 4] = whiteners[1] = whiteners[:, :, 7] = 0
        self.check(kernel, X, means, whiteners)

    def test_far_classes_take_the_exact_route(self, kernel):
        self.check(kernel, *problem(*self.SHAPE))
        self.check(kernel, *problem(*self.SHAPE, spread=1e4))

    def test_a_class_that_is_far_narrower_in_one_feature(self, kernel):
        X, means, whiteners = problem(*self.SHAPE)
        self.check(kernel, X, means, whiteners)
        means[:, 0] = 0
        whiteners[0, :, 0] *= 1e9
        self.check(kernel, X, means, whiteners)

    @pytest.mark.parametrize("k", [3, 6], ids=["one group", "two groups"])
    def test_nearest_classes_ties_and_faults(self, kernel, k):
        X, means, whiteners = problem(20, 12, k)
        means[-1], whiteners[-1] = means[0], whiteners[0]
        expected, offsets = squared_distances(X, means, whiteners), np.zeros(k, np.float32)
        nearest = functools.partial(run_distances, X, means, whiteners, output="nearest")
        faulty = np.float32([0] * (k - 1) + [np.nan])
        with kernel(group=4):
            found, *unscored = map(nearest, (offsets, faulty, offsets - np.inf))
        np.testing.assert_array_equal(found.label, expected.argmin(1))
        np.testing.assert_allclose(found.distance_sq, expected.min(1), rtol=RTOL)
        for each in unscored:
            assert (each.label == -1).all()
            assert np.isnan(each.distance_sq).all()


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def test_it_declines_what_it_cannot_serve():
    def serves(n=5, d=4, dtype=np.float32, output="labels", **options):
        planes = Affine(centre=shaped(d), matrix=shaped(d, 1000), output=output, **options)
        return KERNELS["affine"].supports(planes, shaped(n, d, dtype=dtype))

    assert serves(n=1, d=1)
    assert serves(n=2**30, d=128)
    for change in {"n": 0}, {"n": 2**31}, {"d": 129}, {"dtype": np.float64}, {"output": "values"}:
        assert not serves(**change)
    assert not serves(skip_missing=True)


def run_affine(X, centre, matrix, output):
    return affine(Affine(centre=centre, matrix=matrix, output=output), X)


def lower_for_h100(function, *args, devices=1):
    h100 = jax.sharding.AbstractDevice("NVIDIA H100", None, "gpu")
    mesh = jax.sharding.AbstractMesh((devices,), ("x",), abstract_device=h100)
    with jax.sharding.use_abstract_mesh(mesh), by_kernel():
        return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@needs_kernel
class TestLowering:
    """Lowering checks layouts, stores and the shared-memory limit, which the interpreter skips."""

    @pytest.mark.parametrize(
        ("n", "d", "k", "output", "x64"),
        [
            (1, 1, 2, "nearest", True),
            (2**22, 64, 24, "scores", False),
            (2**30 + 1, 128, 1, "distances", True),
        ],
    )
    def test_distances(self, n, d, k, output, x64):
        run = functools.partial(run_distances, output=output)
        with jax.enable_x64(x64):
            assert "mosaic_gpu" in lower_for_h100(run, shaped(n, d), shaped(k, d), shaped(k, d, d))

    @pytest.mark.parametrize(("d", "k", "output"), [(67, 21, "log_proba"), (128, 100, "labels")])
    def test_affine(self, d, k, output):
        run = functools.partial(run_affine, output=output)
        assert "mosaic_gpu" in lower_for_h100(run, shaped(1001, d), shaped(d), shaped(d, k))

    def test_each_device_gives_the_kernel_its_own_rows_unpadded(self):
        run = jax.shard_map(
            functools.partial(run_distances, output="labels"),
            in_specs=(jax.P("x"), jax.P(), jax.P()),
            out_specs=jax.P("x"),
        )
        mesh = jax.sharding.AbstractMesh((2,), ("x",))
        X = jax.ShapeDtypeStruct(
            (2002, 20), np.float32, sharding=jax.NamedSharding(mesh, jax.P("x"))
        )
        text = lower_for_h100(run, X, shaped(17, 20), shaped(17, 20, 20), devices=2)
        (launch,) = (line for line in text.splitlines() if "@mosaic_gpu" in line)
        assert "(tensor<1001x20xf32>," in launch


@needs_hopper
class TestOnHopper:
    @pytest.mark.parametrize("number", range(3))
    @pytest.mark.parametrize("shape", [(200_003, 64, 16), (200_003, 64, 1), (50_001, 128, 7)])
    def test_every_config_on_a_full_card(self, shape, number):
        args = problem(*shape)
        with by_kernel(number):
            np.testing.assert_allclose(run_distances(*args), squared_distances(*args), rtol=RTOL)

    @pytest.mark.parametrize("number", range(2))
    def test_linear_posteriors_on_a_full_card(self, number):
        model, X, scores = classifier("linear", 200_003, 64, 16)
        with by_kernel(number):
            assert_posteriors(discriminant.predict_log_proba(model, X), scores)

    @pytest.mark.parametrize(("n", "d", "k"), [(2**23, 128, 2), (2**26, 8, 16)], ids=["in", "out"])
    def test_arrays_over_four_gibibytes(self, n, d, k):
        _, means, whiteners = problem(1, d, k)
        X = jax.random.normal(jax.random.key(0), (n + 1001, d), jnp.float32)
        with by_kernel():
            found = run_distances(X, means, whiteners)
        for rows in (slice(1000), slice(n // 2 - 500, n // 2 + 500), slice(-2000, None)):
            expected = squared_distances(X[rows], means, whiteners)
            np.testing.assert_allclose(found[rows], expected, rtol=RTOL)


def matrix_unit(operands):
    """The sum of ``a @ b.T``, rounded towards zero to float32 after every 16 terms."""
    total = 0.0
    for a, b in operands:
        for i in range(0, a.shape[1], 16):
            fraction, exponent = np.frexp(total + a[:, i : i + 16] @ b[:, i : i + 16].T)
            total = np.ldexp(np.trunc(np.ldexp(fraction, 24)), exponent - 24)
    return total


@pytest.mark.rounding
class TestTruncation:
    """A matrix unit truncates as it sums, and the interpreter does not."""

    def error(self, products, d, deviations=0.0):
        """The worst relative error of a distance, with the centre so far from the mean."""
        X, means, whiteners = problem(500, d, 1)
        centre = means + np.float32(deviations / np.sqrt(d))
        (matrix,), feature_scales, (scale,) = map(np.asarray, equilibrate(jnp.asarray(whiteners)))
        u = (X - centre) * feature_scales
        up, down = map(np.asarray, power_of_two_below(14, jnp.abs(u).max(1, keepdims=True)))
        left, right = (np.float64(split_in_halves(jnp.asarray(a))) for a in (u * up, matrix))
        z = np.float32(matrix_unit((left[i], right[j]) for i, j in products)) * down
        z += (matrix * ((centre - means) * feature_scales)).sum(1)
        found = (z * z).sum(1) * scale**2
        return np.abs(found / squared_distances(X, means, whiteners)[:, 0] - 1).max()

    @pytest.mark.parametrize("d", [3, 64, 128])
    def test_three_products_reach_float32_and_fewer_do_not(self, d):
        assert self.error(scoring.PRODUCTS, d) < RTOL
        for omitted in scoring.PRODUCTS:
            assert self.error([p for p in scoring.PRODUCTS if p != omitted], d) > 10 * RTOL

    def test_small_products_must_come_first(self):
        assert self.error(scoring.PRODUCTS[::-1], 128) > 2 * self.error(scoring.PRODUCTS, 128)

    def test_one_centre_serves_as_far_as_it_is_used(self):
        def error(deviations):
            return self.error(scoring.PRODUCTS, 64, deviations)

        assert error(MAX_DEVIATIONS) < 1e-5 < error(10 * MAX_DEVIATIONS)
