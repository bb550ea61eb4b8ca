"""The fused Hopper kernel: simulated, lowered, its rounding emulated, and run on a card, if any."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mvjax._passes.mosaic import MIN_JAX
from mvjax._passes.mosaic.split import CORRECTIONS, split

HAS_KERNEL = jax.__version_info__ >= MIN_JAX
if HAS_KERNEL:
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    from mvjax._passes.mosaic import scoring as mosaic

HAS_HOPPER = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
needs_kernel = pytest.mark.skipif(not HAS_KERNEL, reason=f"needs JAX {MIN_JAX} or later")
needs_hopper = pytest.mark.skipif(not HAS_HOPPER, reason="needs a Hopper GPU")

# Sixteen times float32's epsilon. One TF32 product misses it a hundredfold.
RTOL = 16 * float(np.finfo(np.float32).eps)


def problem(n, d, k, offset=0.0, spread=1.0):
    rng = np.random.default_rng([n, d, k])
    means = offset + spread * rng.standard_normal((k, d))
    X = means[rng.integers(k, size=n)] + rng.standard_normal((n, d))
    whiteners = np.eye(d) + np.tril(rng.standard_normal((k, d, d))) / (2 * np.sqrt(d))
    return tuple(a.astype(np.float32) for a in (X, means, whiteners))


def reference(X, means, whiteners):
    X, means, whiteners = (np.asarray(a, np.float64) for a in (X, means, whiteners))
    return np.stack(
        [(((X - m) @ W.T) ** 2).sum(1) for m, W in zip(means, whiteners, strict=True)], axis=1
    )


def simulate(*args, **options):
    with jax.default_device(jax.devices("cpu")[0]):
        interpret = InterpretGPUParams(detect_races=True)
        distances = np.asarray(mosaic.squared_distances(*args, interpret=interpret, **options))
    assert not gpu_callbacks.get_races().races_found
    return distances


@pytest.fixture(params=["interpreter", pytest.param("hopper", marks=needs_hopper)])
def run(request):
    return simulate if request.param == "interpreter" else mosaic.squared_distances


@needs_kernel
class TestKernel:
    @pytest.mark.parametrize(
        ("shape", "tiling", "x64"),
        [
            pytest.param((1, 1, 1), (), True, id="smallest"),
            pytest.param((197, 64, 3), (), False, id="a last block of five rows"),
            pytest.param((131, 37, 5), (128, 32, 3), True, id="narrow panels, three stages"),
            pytest.param((64, 68, 2), (64, 64, 1), True, id="three strips, one stage"),
            pytest.param((9, 128, 2), (), True, id="widest"),
        ],
    )
    def test_matches_float64(self, run, shape, tiling, x64):
        args = problem(*shape)
        with jax.enable_x64(x64):
            distances = run(*args, tiling=mosaic.Tiling(*tiling))
        assert distances.dtype == np.float32
        assert distances.shape == (shape[0], shape[2])
        np.testing.assert_allclose(distances, reference(*args), rtol=RTOL)

    @pytest.mark.parametrize(("offset", "spread"), [(1e6, 1.0), (0.0, 1e5)])
    def test_distant_means_cost_no_accuracy(self, run, offset, spread):
        args = problem(70, 20, 3, offset, spread)
        np.testing.assert_allclose(run(*args), reference(*args), rtol=RTOL)

    def test_singular_whiteners(self, run):
        X, means, whiteners = problem(70, 20, 3)
        whiteners[0, 4] = whiteners[0, :, 4] = whiteners[1] = 0
        expected = reference(X, means, whiteners)
        np.testing.assert_allclose(run(X, means, whiteners), expected, rtol=RTOL)

    def test_ignores_the_upper_triangle(self, run):
        X, means, whiteners = problem(70, 20, 3)
        distances = run(X, means, whiteners + np.triu(np.ones_like(whiteners), 1))
        np.testing.assert_allclose(distances, reference(X, means, whiteners), rtol=RTOL)

    @pytest.mark.filterwarnings("ignore:invalid value encountered in matmul")
    def test_a_nonfinite_row_spoils_only_itself(self, run):
        X, means, whiteners = problem(70, 20, 3)
        whiteners[:, :, 19] = 0
        expected = reference(X, means, whiteners)
        X[[0, 31, 69], [0, 7, 19]] = np.nan, np.inf, -np.inf
        expected[[0, 31, 69]] = np.nan
        np.testing.assert_allclose(run(X, means, whiteners), expected, rtol=RTOL)

    def test_refuses_what_it_cannot_serve(self):
        X, means, whiteners = problem(5, 4, 2)
        assert mosaic.supports(1, 1, 1)
        assert mosaic.supports(2**30, 128, 1000)
        for shape in [(0, 4, 2), (5, 0, 2), (5, 4, 0), (5, 129, 2), (2**31, 4, 2)]:
            assert not mosaic.supports(*shape)
        with pytest.raises(ValueError, match="d <= 128"):
            mosaic.squared_distances(*problem(5, 129, 2))
        with pytest.raises(ValueError, match="multiples of 64"):
            mosaic.squared_distances(X, means, whiteners, tiling=mosaic.Tiling(rows=100))


def lower_for_h100(n, d, k, **options):
    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(n, d), (k, d), (k, d, d)]]
    h100 = jax.sharding.AbstractDevice("NVIDIA H100", None, "gpu")
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((1,), ("x",), abstract_device=h100)
    ):
        traced = jax.jit(functools.partial(mosaic.squared_distances, **options)).trace(*args)
        return traced.lower(lowering_platforms=("cuda",)).as_text()


@needs_kernel
class TestLowering:
    """Lowering checks layouts, copies and the shared-memory limit, which the interpreter skips."""

    @pytest.mark.parametrize(
        ("shape", "x64"), [((1, 1, 1), True), ((1001, 67, 3), False), ((2**30 + 1, 128, 5), True)]
    )
    def test_shapes(self, shape, x64):
        with jax.enable_x64(x64):
            assert "mosaic_gpu" in lower_for_h100(*shape)

    def test_every_tiling(self):
        for tiling in mosaic.TILINGS:
            assert "mosaic_gpu" in lower_for_h100(2**22, 64, 16, tiling=tiling)

    def test_rows_reach_the_kernel_unpadded(self):
        lines = lower_for_h100(1001, 20, 3).splitlines()
        (kernel,) = (line for line in lines if "@mosaic_gpu" in line)
        assert "(tensor<1001x20xf32>," in kernel


@needs_kernel
@needs_hopper
class TestOnHopper:
    @pytest.mark.parametrize("shape", [(200_003, 64, 16), (200_003, 64, 1), (50_001, 128, 7)])
    def test_every_tiling_on_a_full_card(self, shape):
        args = problem(*shape)
        expected = reference(*args)
        for tiling in mosaic.TILINGS:
            distances = mosaic.squared_distances(*args, tiling=tiling)
            np.testing.assert_allclose(distances, expected, rtol=RTOL, err_msg=str(tiling))

    @pytest.mark.parametrize(("d", "k"), [(128, 2), (16, 128)], ids=["input", "output"])
    def test_arrays_over_four_gibibytes(self, d, k):
        _, means, whiteners = problem(1, d, k)
        X = jax.random.normal(jax.random.key(0), (2**23 + 1001, d), jnp.float32)
        distances = mosaic.squared_distances(X, means, whiteners)
        for rows in (slice(1000), slice(2**22 - 500, 2**22 + 500), slice(-2000, None)):
            expected = reference(X[rows], means, whiteners)
            np.testing.assert_allclose(distances[rows], expected, rtol=RTOL)


def truncate(x, bits):
    """Round float64 towards zero to `bits` significant bits."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.trunc(np.ldexp(fraction, bits)), exponent - bits)


def matrix_unit(operands, bits):
    """Sum of `a @ b.T`, truncating operands to `bits`, and the total to float32 every 16 terms."""
    total = 0.0
    for pair in operands:
        a, b = (truncate(np.asarray(x).astype(np.float64), bits) for x in pair)
        for i in range(0, a.shape[1], 16):
            total = truncate(total + a[:, i : i + 16] @ b[:, i : i + 16].T, 24)
    return total


class TestSplit:
    def test_pieces_sum_exactly(self):
        rng = np.random.default_rng(0)
        x = np.ldexp(rng.uniform(1, 2, 10_000), rng.integers(-103, 127, 10_000))
        x = np.r_[x, -x, 0, np.finfo(np.float32).max].astype(np.float32)
        pieces = jax.jit(split)(x)
        assert all(piece.dtype == jnp.bfloat16 for piece in pieces)
        np.testing.assert_array_equal(sum(np.asarray(p).astype(np.float64) for p in pieces), x)

    def test_nonfinite_values_become_nan(self):
        assert jnp.isnan(sum(split(jnp.array([np.nan, np.inf, -np.inf], jnp.float32)))).all()

    @pytest.mark.parametrize("d", [3, 64, 128])
    def test_six_products_reach_float32_and_fewer_do_not(self, d):
        X, means, whiteners = problem(500, d, 1)
        centred, whitener = X - means, whiteners[0]
        left, right = split(jnp.asarray(centred)), split(jnp.asarray(whitener))
        products = [(left[i], right[j]) for i, j in (*CORRECTIONS, (0, 0))]
        expected = reference(X, means, whiteners)[:, 0]

        def error(operands, bits):
            return np.abs((matrix_unit(operands, bits) ** 2).sum(1) / expected - 1).max()

        assert error(products, bits=8) < RTOL
        assert error([(centred, whitener)], bits=11) > 100 * RTOL  # Unsplit, as TF32.
        for omitted in range(len(products)):
            assert error(products[:omitted] + products[omitted + 1 :], bits=8) > RTOL
