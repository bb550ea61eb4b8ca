"""The one place that decides which form of a pass runs, and with which config."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import jax
from jax import lax

from mvjax._core import options
from mvjax._core.options import Plan
from mvjax._core.transforms import batch_as, differentiate_as
from mvjax._rows import config as xla_configs
from mvjax._rows.blocks import add, count_rows
from mvjax._rows.config import XlaConfig
from mvjax._rows.shards import on_shards

Operands = TypeVar("Operands")
Rows = TypeVar("Rows")
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Kernel(Generic[Operands, Rows, Result]):
    """A faster form of a pass for some shapes and chips. It needs no rule for `grad` or `vmap`.

    Attributes:
        name: What ``options(kernels=)`` calls it.
        needs: What ``supports`` demands, in words, for the error when it is named in vain.
        supports: Whether it can serve these operands and rows, judged by their shapes and types.
        runs_on: Whether it can run on the chip of this name.
        configs: Its tilings, the default first.
        run: ``run(operands, rows, config)``, on one device's rows.
    """

    name: str
    needs: str
    supports: Callable[[Operands, Rows], bool]
    runs_on: Callable[[str], bool]
    configs: tuple[Hashable, ...]
    run: Callable[..., Result]


@dataclasses.dataclass(frozen=True)
class Pass(Generic[Operands, Rows, Result]):
    """A computation over rows, in all its forms.

    Attributes:
        reference: A few plain lines that define the result. Tests hold every form to them.
        xla: The form that runs everywhere, and supplies every form's derivatives and batching.
        kernels: Faster forms for some shapes and chips.
        sums: Whether the result is a sum over the rows. Otherwise it has an entry for each.
    """

    name: str
    reference: Callable[[Operands, Rows], Result]
    xla: Callable[[Operands, Rows, XlaConfig], Result]
    kernels: tuple[Kernel[Operands, Rows, Result], ...] = ()
    sums: bool = False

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
        on_cpu, on_gpu = self._plans(operands, rows)
        if (log := options.current().log) is not None:
            log.plans.append(on_cpu if target_chip() == "cpu" else on_gpu)
        if on_cpu == on_gpu:
            return self._form(on_cpu.form, on_cpu.config)(operands, rows)
        # The platform is known only when the program is lowered.
        cpu, gpu = (self._form(plan.form, plan.config) for plan in (on_cpu, on_gpu))
        return lax.platform_dependent(operands, rows, cpu=cpu, default=gpu)

    def _plans(self, operands: Operands, rows: Rows) -> tuple[Plan, Plan]:
        """How the pass runs on a CPU, and how on a GPU."""
        wanted, n = options.current(), count_rows(rows)
        for choice in wanted.pinned:
            if choice.pass_name == self.name:
                return (Plan(*choice, "it is pinned"),) * 2
        on_gpu = self._plan_for_gpu(operands, rows)
        few = not jax.export.is_symbolic_dim(n) and n <= xla_configs.FEW_ROWS
        if few and on_gpu.form == "xla" and wanted.products == "float32":
            return (Plan(self.name, "xla", xla_configs.SMALL, "few rows need no tuning"),) * 2
        return Plan(self.name, "xla", xla_configs.CPU, "it is the one tuned for a CPU"), on_gpu

    def _plan_for_gpu(self, operands: Operands, rows: Rows) -> Plan:
        wanted, chip = options.current(), target_chip()
        xla = functools.partial(
            Plan, self.name, "xla", xla_configs.GPU._replace(products=wanted.products)
        )
        if wanted.kernels == "xla" or not self.kernels:
            return xla("it was asked for" if self.kernels else "the pass has no kernel")
        reason = "kernels are off unless they are asked for"
        for kernel in self.kernels:
            named = kernel.name == wanted.kernels
            if not named and not wanted.fused:
                continue
            if kernel.runs_on(chip) and kernel.supports(operands, rows):
                return Plan(self.name, kernel.name, kernel.configs[0], "it was asked for")
            reason = f"the {kernel.name} kernel of {self.name} needs {kernel.needs}"
            if named:
                shapes = [f"{a.dtype}{list(a.shape)}" for a in jax.tree.leaves(rows)]
                raise ValueError(f"kernels={kernel.name!r}, but {reason}; got {shapes} on {chip}.")
        return xla(reason)

    def _form(self, name: str, config: Hashable) -> Callable[[Operands, Rows], Result]:
        if name == "xla":
            return functools.partial(self.xla, config=config)  # type: ignore[call-arg]
        (kernel,) = (kernel for kernel in self.kernels if kernel.name == name)
        by_xla = self._form("xla", xla_configs.GPU)
        by_kernel = batch_as(functools.partial(kernel.run, config=config), by_xla)
        return differentiate_as(by_kernel, lambda _, *args: by_xla(*args))


def target_chip() -> str:
    """The name of the chip that code is being traced for, such as "NVIDIA H100 80GB HBM3"."""
    return (jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]).device_kind
