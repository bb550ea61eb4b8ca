"""The sums of a fit in the form that a GPU runs."""

import re

import jax
import numpy as np
import pytest
from support import close, for_gpu

import mvjax as mv
from mvjax._src.core.options import Choice, pinned
from mvjax._src.ops.class_sums import SumsAbout, class_sums, reference, xla
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.config import GPU

N, D, K = 2**22, 64, 16
FORMS = {"full": {}, "pooled": {"pooled": True}, "diagonal": {"diagonal": True}}


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def products(batch, k=1, **form):
    """The two operands and the result's shape, for each product of the pass on a GPU."""
    columns = D + (0 if batch.targets is None else batch.targets.shape[1])
    text = for_gpu(class_sums, SumsAbout(centres=floats(k, columns), **form), batch)
    return re.findall(r"dot_general (%\w+), (%\w+),.*-> tensor<(\w+)xf32>", text)


def test_one_target_neither_widens_the_product_nor_splits_the_rows():
    ((_, _, shape),) = products(Batch(floats(N, D), targets=floats(N, 1)))
    assert shape == "1024x64x64"


@pytest.mark.parametrize("form", ["pooled", "diagonal"])
def test_rows_that_are_stored_twice_come_in_blocks_of_half_the_size(form):
    batch = Batch(floats(N, D), jax.ShapeDtypeStruct((N,), np.int32), floats(N))
    assert {shape.split("x")[0] for *_, shape in products(batch, K, **FORMS[form])} == {"512"}


def test_weighted_rows_are_one_array_on_both_sides_of_the_product():
    about, batch = SumsAbout(centres=floats(1, D)), Batch(floats(4096, D), weights=floats(4096))
    text = for_gpu(lambda *args: xla.run(*args, GPU), about, batch)
    ((left, right),) = re.findall(r"dot_general (%\w+), (%\w+),", text)
    assert left == right


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("k", "form"), [(1, "full"), *((4, form) for form in FORMS)])
def test_padding_adds_nothing_to_the_sums(k, form, weighted):
    rng = np.random.default_rng(0)
    weights = rng.integers(3, size=301) / 3 if weighted else None
    X, y = 1e4 + rng.normal(size=(301, 10)), rng.normal(size=(301, 1))
    batch = Batch(X, rng.integers(k, size=301), weights, y)
    about = SumsAbout(centres=np.tile(np.append(X[0], 5.0), (k, 1)), **FORMS[form])
    found = jax.jit(lambda *args: xla.run(*args, GPU._replace(panel_rows=64)))(about, batch)
    for ours, expected in zip(found, reference.run(about, batch), strict=True):
        close(ours, expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("n", "weighted"), [(100, False), (5001, False), (5001, True)])
def test_a_value_that_is_not_finite_reaches_its_own_class_alone(n, weighted, form):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(n, 10)).astype(np.float32), np.arange(n) % 3
    y[1:5] = 3  # a class that the sample of every fifth row misses
    w = rng.uniform(0.1, 0.9, n).astype(np.float32)
    weights, others = w if weighted else None, [0, 1, 3]
    with pinned(Choice("class_sums", "xla", GPU)):
        clean = mv.moments.by_class(X, y, 4, weights=weights, **FORMS[form])
        for values in [np.nan, 0], [-np.inf, 0], [np.inf, -np.inf]:
            X[[5, 20], 7] = values
            found = mv.moments.by_class(X, y, 4, weights=weights, **FORMS[form])
            assert found.fault.tolist() == [mv.Status.NOT_FINITE, -1, 7]
            assert np.argwhere(~np.isfinite(found.mean)).tolist() == [[2, 7]]
            for name in ["mean"] if form == "pooled" else ["mean", "scatter"]:
                ours, expected = (np.asarray(getattr(m, name))[others] for m in (found, clean))
                np.testing.assert_allclose(ours, expected, atol=1e-5 * np.abs(expected).max())
