import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import close

from benchmarks import sections
from benchmarks.hlo import usual_kernels
from benchmarks.losses import STEPS


def kernels_of(function):
    return usual_kernels(jax.jit(function).lower(jnp.ones(4096)).compile().as_text())


def test_a_kernel_counts_its_bytes_and_each_step_of_a_counted_loop():
    assert [kernel[1:] for kernel in kernels_of(lambda x: jnp.sin(x) + 1)] == [(8 * 4096, 1)]
    looped = kernels_of(lambda x: lax.fori_loop(0, 7, lambda _, x: jnp.sin(x) + 1, x))
    assert (8 * 4096, 7) in [kernel[1:] for kernel in looped]


@pytest.mark.parametrize(("arms", "sorts"), [((jnp.sort, jnp.sin), 0), ((jnp.sin, jnp.sort), 1)])
def test_only_the_false_arm_of_a_branch_counts(arms, sorts):
    kernels = kernels_of(lambda x: lax.cond(x[0] > 0, *arms, x))
    assert sum("sort" in kernel.name for kernel in kernels) == sorts


def test_publishing_replaces_only_its_own_section(tmp_path, monkeypatch):
    monkeypatch.setattr(sections, "DOCS", tmp_path)
    page = "Before\n<!-- a -->\n{}\n<!-- /a -->\n<!-- b -->\nold\n<!-- /b -->\n"
    (tmp_path / "page.md").write_text(page.format("old"))
    sections.publish("a", "new")
    assert (tmp_path / "page.md").read_text() == page.format("new")


@pytest.mark.parametrize("kind", ["linear", "quadratic"])
@jax.numpy_rank_promotion("allow")
def test_the_episodes_by_hand_agree_with_the_full_formulas(kind):
    wide = STEPS[f"{kind} episodes"]._replace(d=32, tasks=2)
    full, task = wide._replace(by_hand=STEPS[kind].by_hand), wide.task()
    task = task._replace(X=task.X.astype(float), queries=task.queries.astype(float))
    results = (jax.tree.leaves(jax.jit(step.function("by hand"))(task)) for step in (wide, full))
    for actual, expected in zip(*results, strict=True):
        close(actual, expected)
