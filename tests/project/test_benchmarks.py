import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import close

from benchmarks.hlo import launches
from benchmarks.losses import STEPS


def branch(x):
    return lax.cond(x[0] > 0, jnp.sort, jnp.cumsum, x)


def counted_loop(body):
    return lambda x: lax.fori_loop(0, 7, lambda _, x: body(x), x)


def open_loop(body):
    return lambda x: lax.while_loop(lambda x: x[0] < 9, body, x)


def launches_of(function):
    return launches(jax.jit(function).lower(jnp.ones(4096)).compile().as_text())


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (counted_loop(jnp.sin), 0),
        (lambda x: branch(jnp.sin(branch(x))), 2),
        (open_loop(branch), 1),
        (counted_loop(branch), 1),
    ],
)
def test_only_the_outermost_branches_on_a_value_count(function, expected):
    assert launches_of(function).branches == expected


def test_kernels_in_a_counted_loop_count_at_each_step():
    assert launches_of(lambda x: jnp.sin(x) + 1) == (0, 1, 0)
    looped = launches_of(counted_loop(lambda x: jnp.sin(x) + 1)).looped_kernels
    assert looped > 0
    assert looped % 7 == 0


@pytest.mark.parametrize("kind", ["linear", "quadratic"])
@jax.numpy_rank_promotion("allow")
def test_the_episodes_by_hand_agree_with_the_full_formulas(kind):
    wide = STEPS[f"{kind} episodes"]._replace(d=32, tasks=2)
    full, task = wide._replace(by_hand=STEPS[kind].by_hand), wide.task()
    task = task._replace(X=task.X.astype(float), queries=task.queries.astype(float))
    results = (jax.tree.leaves(jax.jit(step.function("by hand"))(task)) for step in (wide, full))
    for actual, expected in zip(*results, strict=True):
        close(actual, expected)
