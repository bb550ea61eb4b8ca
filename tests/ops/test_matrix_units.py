"""Where scoring uses a GPU's matrix units by default, and how it rounds there."""

import functools

import awkward
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special
from support import for_gpu

import mvjax as mv
from mvjax import discriminant
from mvjax._src.core.options import Choice, pinned
from mvjax._src.linalg.arithmetic import matmul
from mvjax._src.ops.runtime.config import GPU, XlaConfig


def program(function, chip="NVIDIA H100 80GB HBM3", d=768, k=1000, dtype=np.float32):
    means, covariance, X = (jax.ShapeDtypeStruct((n, d), dtype) for n in (k, d, 2**16))
    model = jax.eval_shape(discriminant.from_parameters, means, covariance)
    return for_gpu(function, model, X, chip=chip)


@pytest.mark.parametrize(
    ("chip", "pays"),
    [
        ("NVIDIA H100 80GB HBM3", True),
        ("NVIDIA A100-SXM4-40GB", True),
        ("NVIDIA GB200", True),
        ("NVIDIA L4", False),
        ("NVIDIA A10G", False),
        ("NVIDIA RTX A1000", False),
        ("NVIDIA GeForce RTX 5090", False),
        ("Tesla T4", False),
    ],
)
def test_only_cards_whose_matrix_units_pay_use_them(chip, pays):
    assert ("= bf16" in program(discriminant.predict, chip)) == pays


def test_narrow_products_float64_and_fits_keep_their_type():
    assert "bf16" not in program(discriminant.predict, d=48, k=16)
    assert "bf16" not in program(discriminant.predict, dtype=np.float64)
    assert "bf16" not in program(lambda _, X: discriminant.fit(X, X.argmax(1) % 2, 2), k=2)
    assert "bf16" not in program(lambda _, X: mv.regression.fit(X, X[:, :100]), k=2)
    with mv.options(products="float32"):
        assert "bf16" not in program(discriminant.predict)


def truncated(x, bits):
    """Float64 numbers, cut toward zero to so many significant bits."""
    kept = lax.bitcast_convert_type(x, jnp.int64) & -(1 << 53 - bits)
    return lax.bitcast_convert_type(kept, jnp.float64)


def on_matrix_units(a, b, bits=8, count=3):
    """``a @ b`` from ``count`` pieces of each, in sums that are truncated after every 16 terms."""

    def pieces(x):
        x = jnp.pad(x.astype(float), ((0, -len(x) % 16), (0, 0))).reshape(-1, 16, x.shape[1])
        for _ in range(count):
            yield (piece := truncated(x, bits))
            x -= piece

    left, right = list(pieces(a.T)), list(pieces(b))
    pairs = [(i, order - i) for order in reversed(range(count)) for i in range(order + 1)]
    terms = [jnp.concatenate([side[p[s]] for p in pairs]) for s, side in enumerate((left, right))]

    def add(total, term):
        return truncated(total + term[0].T @ term[1], 24), None

    return lax.scan(add, jnp.zeros((len(a), b.shape[1])), terms)[0].astype(jnp.float32)


D, N = 192, 4200
PROBLEMS = {
    "decaying": lambda k: awkward.rotated(np.geomspace(1, 1e-7, D), N, k),
    "far from the origin": lambda k: (lambda X, y: (X + 300, y))(
        *awkward.rotated(np.ones(D), N, k)
    ),
    "mixed units": lambda k: (lambda X, y: (X * np.geomspace(1e-6, 1e6, D), y))(
        *awkward.rotated(np.geomspace(1, 1e-3, D), N, k)
    ),
    "far classes": lambda k: (lambda X, y: (X + 1e3 * (y % 2)[:, None], y))(
        *awkward.rotated(np.ones(D), N, k)
    ),
}
ROUNDINGS = {
    "float32": matmul,
    "bf16x6": on_matrix_units,
    "tf32": functools.partial(on_matrix_units, bits=11, count=1),
}


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize(("kind", "k"), [("quadratic", 3), ("linear", 40)])
def test_emulated_matrix_units_are_about_as_accurate_as_float32(kind, k, problem, monkeypatch):
    X, y = PROBLEMS[problem](k)
    X = X.astype(np.float32)
    model = discriminant.fit(X, y, k, kind=kind)
    mv.check(model)
    steps = X[None, :400].astype(float) - np.asarray(model.means, float)[:, None]
    squared = np.square(steps @ np.asarray(model.whiteners, float).mT).sum(2).T
    offsets = np.log(np.float64(model.priors)) - np.float64(model.structure.log_det) / 2
    proba, errors = special.softmax(offsets - squared / 2, 1), {}
    monkeypatch.setattr(XlaConfig, "scoring_product", lambda c, a, b: ROUNDINGS[c.products](a, b))
    for products in ROUNDINGS:
        config = GPU._replace(products=products, block_entries=2**27 + 1)  # in no other's cache
        with pinned(*(Choice(name, "xla", config) for name in ("distances", "linear_decisions"))):
            found = discriminant.mahalanobis_sq(model, X), discriminant.predict_proba(model, X)
        errors[products] = np.array(
            [
                np.abs(np.float64(found[0][:400]) / squared - 1).max(),
                np.abs(np.float64(found[1][:400]) - proba).max(),
            ]
        )
    assert (errors["bf16x6"] <= 4 * errors["float32"] + 1e-6).all()
    assert errors["bf16x6"][0] < errors["tf32"][0] / 100
