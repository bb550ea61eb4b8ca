"""Merging over the axes of vmap, shard_map and pmap."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import IRIS, SPECIES, close

import mvjax as mv
from mvjax import moments

# Four parts, none of which has every class. The second has no weight at all.
X, Y = IRIS[:148].reshape(4, 37, 4), SPECIES[:148].reshape(4, 37)
W = (1.0 + np.arange(148) % 3).reshape(4, 37) * np.array([[1], [0], [1], [1]])
LINE = jax.make_mesh((4,), ("i",), (AxisType.Auto,))
GRID = jax.make_mesh((2, 2), ("i", "j"), (AxisType.Auto,) * 2)


def sharded(function, mesh=LINE, axes="i", **options):
    def own(*parts):
        return function(*(a[0] for a in parts), axes)

    return jax.shard_map(own, mesh=mesh, in_specs=P(axes), out_specs=P(), **options)


def mapped(function):
    return jax.vmap(lambda *part: function(*part, "i"), out_axes=None, axis_name="i")


def mapped_in_shards(function):
    def own(*parts):
        return jax.vmap(lambda *a: function(*a, ("i", "v")), out_axes=None, axis_name="v")(*parts)

    # With check_vma, JAX allows no collective over an inner vmap's axis, not even pmean.
    return jax.shard_map(own, mesh=GRID, in_specs=P("i"), out_specs=P(), check_vma=False)


MAPS = {
    "vmap": mapped,
    "shard_map": sharded,
    "unchecked": functools.partial(sharded, check_vma=False),
    "two_axes": functools.partial(sharded, mesh=GRID, axes=("i", "j")),
    "vmap_in_shard_map": mapped_in_shards,
}
each_map = pytest.mark.parametrize("over", MAPS.values(), ids=MAPS)


def by_class(X, y, w, axis_name, **form):
    return moments.merge_across(moments.by_class(X, y, 4, weights=w, **form), axis_name)


def expected_of(X):
    """Each class's weight, mean and scatter. The last class has no rows."""
    X, shares = X.reshape(-1, 4).astype(float), np.eye(4)[Y.ravel()] * W.reshape(-1, 1)
    means = shares.T @ X / np.maximum(shares.sum(0), 1)[:, None]
    u = X[:, None] - means
    return shares.sum(0), means, np.einsum("nk,nki,nkj->kij", shares, u, u)


@each_map
def test_float32_far_from_the_origin_equals_one_pass_in_float64(over):
    far = (X + 1e4).astype(np.float32)
    found = jax.jit(over(by_class))(far, Y, W.astype(np.float32))
    weight, mean, scatter = expected_of(far)
    assert (found.status, found.mean.dtype) == (0, np.float32)
    assert found.count.tolist() == [37, 26, 48, 0]
    close(found.weight, weight)
    close(found.mean, mean, 1e-7)
    close(found.scatter, scatter, 1e-6)


def test_pmap_gives_each_device_the_whole():
    job = functools.partial(by_class, axis_name="i", diagonal=True, pooled=True)
    found = jax.pmap(job, "i")(X, Y, W)
    close(found.scatter, np.tile(np.diag(expected_of(X)[2].sum(0)), (4, 1, 1)))


def test_vmap_over_an_explicitly_sharded_axis():
    split = NamedSharding(jax.make_mesh((4,), ("x",), (AxisType.Explicit,)), P("x"))
    found = jax.jit(mapped(by_class))(*jax.device_put((X, Y, W), split))
    close(found.scatter, expected_of(X)[2])


def test_one_axis_of_two_leaves_the_other_apart():
    def own(X):
        return moments.merge_across(moments.compute(X[0]), "j").variance()[None]

    found = jax.jit(jax.shard_map(own, mesh=GRID, in_specs=P(("i", "j")), out_specs=P("i")))(X)
    close(found, X.reshape(2, 74, 4).var(1))


def test_the_first_fault_is_kept_and_so_are_names():
    def whole(X, axis_name):
        part = moments.compute(X).replace(feature_names="abcd")
        return moments.merge_across(part, axis_name)

    spoiled = X.copy()
    spoiled[1, 5, 2], spoiled[2, 0, 3] = np.inf, np.nan
    found = jax.jit(MAPS["two_axes"](whole))(spoiled)
    assert found.fault.tolist() == [mv.Status.NOT_FINITE, -1, 2]
    assert found.feature_names == tuple("abcd")


def test_moments_that_all_members_share_count_once_for_each():
    def whole(_, axis_name):
        return moments.merge_across(moments.compute(IRIS), axis_name)

    for over in mapped, sharded:
        close(jax.jit(over(whole))(X).scatter, 600 * np.cov(IRIS.T, ddof=0))


def batch_norm(X, w, axis_name):
    whole = moments.merge_across(moments.compute(X, weights=w, diagonal=True), axis_name)
    normalised = (X - whole.mean[None]) / jnp.sqrt(whole.variance())[None]
    return jax.lax.psum(jnp.sin(normalised).sum(), axis_name)


def plain_batch_norm(X, w):
    X, w = X.reshape(-1, 4), w.ravel() / w.sum()
    u = X - (w @ X)[None]
    return jnp.sin(u / jnp.sqrt(w @ u**2)[None]).sum()


@each_map
def test_gradients_of_batch_norm_even_in_a_part_with_no_weight(over):
    found, expected = (
        jax.jit(jax.grad(f, (0, 1)))(X, W) for f in (over(batch_norm), plain_batch_norm)
    )
    jax.tree.map(close, found, expected)


def test_second_derivatives():
    steps = tuple(jnp.asarray(np.random.default_rng(0).standard_normal(a.shape)) for a in (X, W))
    found, expected = (
        jax.jit(lambda *at, f=f: jax.jvp(jax.grad(f, (0, 1)), at, steps)[1])(X, W)
        for f in (sharded(batch_norm), plain_batch_norm)
    )
    jax.tree.map(close, found, expected)


def test_a_scan_inside_shard_map_keeps_one_running_state():
    def running(X, axis_name):
        def step(seen, row):
            batch = moments.merge_across(moments.compute(row[None]), axis_name)
            return moments.scale(seen, 0.9).merge(batch), None

        return jax.lax.scan(step, moments.empty(4), X)[0].covariance()

    weights = np.tile(0.9 ** np.arange(36, -1, -1), 4)
    close(jax.jit(sharded(running))(X), np.cov(IRIS[:148].T, aweights=weights, ddof=0))


def test_stacks_merge_member_by_member():
    def groups(X, y, w, axis_name):
        return moments.merge_across(moments.by_group(X, y, 4, weights=w), axis_name)

    close(mapped(groups)(X, Y, W).scatter, expected_of(X)[2])


def test_other_records_are_refused():
    with pytest.raises(TypeError, match="must be a Moments"):
        moments.merge_across(X, "i")
