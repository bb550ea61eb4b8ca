"""Running a pass: on each device, by the planned implementation, and under any transformation."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Generic

import jax
from jax import lax
from jaxtyping import PyTree

from mvjax._src.core import options
from mvjax._src.core.options import target_chip
from mvjax._src.core.plans import marked
from mvjax._src.core.transforms import (
    varying_like,
    vmap_where,
    with_jvp,
    with_present_options,
    with_vmap,
)
from mvjax._src.native.lowering import on_this_cpu
from mvjax._src.ops.runtime import config as xla_configs
from mvjax._src.ops.runtime.blocks import add
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.runtime.kernel import Kernel, Operands, Result, Rows
from mvjax._src.ops.runtime.planning import Planner, gpu_config, has_few_rows
from mvjax._src.ops.runtime.problems import kind_of_problem
from mvjax._src.ops.runtime.shards import on_shards

_MOST_SLICED = 2**21


@dataclasses.dataclass(frozen=True)
class Pass(Generic[Operands, Rows, Result]):
    """A computation over rows, in all its implementations.

    Attributes:
        reference: A few plain lines that define the result. Tests hold every implementation to
            them.
        xla: The implementation that runs everywhere, and by default gives kernels their derivatives
            and batching.
        kernels: Faster implementations for some shapes and chips.
        sums: Whether the result is a sum over the rows. Otherwise it has an entry for each.
        linearise: ``linearise(result, operands, rows, config)`` has the pass's derivative at a
            kernel's result. Without it, a derivative computes the result again by XLA.
    """

    name: str
    reference: Callable[[Operands, Rows], Result]
    xla: Callable[[Operands, Rows, XlaConfig], Result]
    kernels: tuple[Kernel[Operands, Rows, Result], ...] = ()
    sums: bool = False
    linearise: Callable[[Result, Operands, Rows, XlaConfig], Result] | None = None

    @property
    def planner(self) -> Planner[Operands, Rows, Result]:
        """What chooses among its implementations."""
        return Planner(self.name, self.kernels, self.sums)

    def __call__(self, operands: Operands, rows: Rows) -> Result:
        """Run the pass on each device's share of ``rows``."""
        return on_shards(self._on_one_device, operands, rows, add if self.sums else None)

    def at_points(self, operands: Operands, X: jax.Array) -> Result:
        """Run the pass on one point, or on points with any leading axes, which the result keeps."""
        if X.ndim == 2:
            return self(operands, X)  # type: ignore[arg-type]
        result = self(operands, X.reshape(-1, X.shape[-1]))  # type: ignore[arg-type]
        return jax.tree.map(lambda a: a.reshape(X.shape[:-1] + a.shape[1:]), result)

    def _on_one_device(self, operands: Operands, rows: Rows) -> Result:
        on_cpu, on_gpu = self.planner.plans(operands, rows)
        if options.current().marks_plans:
            plan = on_cpu if target_chip() == "cpu" else on_gpu
            problem = kind_of_problem(self.name, operands, rows)
            rows = marked(rows, plan._replace(problem=problem))
        if on_cpu[:3] == on_gpu[:3] or (on_cpu.form == "native" and target_chip() == "cpu"):
            return self._implementation(on_cpu.form, on_cpu.config)(operands, rows)
        # The platform is known only when the program is lowered.
        cpu, gpu = (self._implementation(plan.form, plan.config) for plan in (on_cpu, on_gpu))
        if (kernel := self.planner.kernel(on_gpu.form)) and kernel.needs_cuda:
            elsewhere = self._implementation("xla", xla_configs.GPU)
            return lax.platform_dependent(operands, rows, cpu=cpu, cuda=gpu, default=elsewhere)
        return lax.platform_dependent(operands, rows, cpu=cpu, default=gpu)

    def _implementation(self, name: str, config: Hashable) -> Callable[[Operands, Rows], Result]:
        if name == "xla":
            return functools.partial(self.xla, config=config)  # type: ignore[call-arg]
        (kernel,) = (kernel for kernel in self.kernels if kernel.name == name)
        by_xla = functools.partial(_on_any_platform, self.xla)

        def run(operands: Operands, rows: Rows) -> Result:
            return varying_like(kernel.run(operands, rows, config), (operands, rows))

        by_kernel = _natively(run, by_xla) if name == "native" else with_vmap(run, by_xla)
        if self.linearise is None:
            return with_jvp(by_kernel, lambda _, *args: by_xla(*args))
        return with_jvp(by_kernel, functools.partial(_on_any_platform, self.linearise))


def _natively(run: Callable[..., Result], by_xla: Callable[..., Result]) -> Callable[..., Result]:
    """``run(operands, rows)`` where a CPU kernel can serve, and ``by_xla`` elsewhere.

    Under ``vmap``, the kernel takes the problems in turn. XLA takes them at once if each has few
    rows, or if each has so many of its own that slicing them out would be a large copy.
    """
    function = jax.custom_batching.custom_vmap(on_this_cpu(run, by_xla))

    @function.def_vmap
    @with_present_options
    def _(size: int, batched: PyTree, operands: PyTree, rows: PyTree) -> tuple[Result, PyTree]:
        X, is_own = (jax.tree.leaves(tree)[0] for tree in (rows, batched[1]))
        one = jax.ShapeDtypeStruct(X.shape[is_own:], X.dtype)
        batch = vmap_where(by_xla, batched, size)
        if not xla_configs.are_few(one) and not (is_own and one.size > _MOST_SLICED):
            in_turn = vmap_where(jax.custom_batching.sequential_vmap(run), batched, size)
            batch = with_vmap(on_this_cpu(in_turn, batch), batch)
        result = batch(operands, rows)
        return result, jax.tree.map(lambda _: True, result)

    return function


def _on_any_platform(function: Callable[..., Result], *args: PyTree) -> Result:
    """``function(*args, config)``, with the platform's config for the rows, ``args[-1]``."""
    if has_few_rows(args[-1]):
        return varying_like(function(*args, xla_configs.SMALL), args)
    cpu, gpu = (functools.partial(function, config=c) for c in (xla_configs.CPU, gpu_config()))
    return varying_like(lax.platform_dependent(*args, cpu=cpu, default=gpu), args)
