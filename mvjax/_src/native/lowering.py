"""Choosing a kernel only once a program is lowered, when it is known where it will run.

``lax.platform_dependent`` would not do. It traces every branch, which is much of a first call's
time, and it would leave the kernel in an exported program, which must run without mvjax.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import mlir
from jaxtyping import Array

from mvjax._src.core.transforms import with_present_options

Result = TypeVar("Result")
Flat = Callable[..., list[Array]]

_on_this_cpu = Primitive("on_this_cpu")
_on_this_cpu.multiple_results = True


def on_this_cpu(
    kernel: Callable[..., Result], elsewhere: Callable[..., Result]
) -> Callable[..., Result]:
    """``kernel(*args)`` on a CPU; ``elsewhere(*args)`` on other devices, and in ``jax.export``.

    Neither may close over a traced value. The result has no rule for ``grad`` or ``vmap``.
    """

    def call(*args: Any) -> Result:
        leaves, tree = jax.tree.flatten(args)

        @with_present_options
        def flat_elsewhere(*leaves: Array) -> list[Array]:
            return jax.tree.leaves(elsewhere(*jax.tree.unflatten(tree, leaves)))

        jaxpr, shapes = jax.make_jaxpr(kernel, return_shape=True)(*args)
        results = _on_this_cpu.bind(*leaves, kernel=jaxpr, elsewhere=flat_elsewhere)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def _run_eagerly(*leaves: Array, **implementations: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_on_this_cpu.bind, **implementations))(*leaves)


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, kernel: ClosedJaxpr, elsewhere: Flat) -> Any:
    module = ctx.module_context
    is_here = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    return mlir.lower_fun(jaxpr_as_fun(kernel) if is_here else elsewhere)(ctx, *args)


_on_this_cpu.def_impl(_run_eagerly)
_on_this_cpu.def_abstract_eval(lambda *_, kernel, elsewhere: kernel.out_avals)
mlir.register_lowering(_on_this_cpu, _lower)
