"""The one place that decides which implementation of a pass runs, and with which config."""

import dataclasses
from collections.abc import Hashable
from typing import Generic

import jax
from jaxtyping import PyTree

from mvjax._src.core import options
from mvjax._src.core.options import Choice, target_chip
from mvjax._src.core.plans import Plan
from mvjax._src.ops.runtime import config as xla_configs
from mvjax._src.ops.runtime import tuning_records
from mvjax._src.ops.runtime.blocks import count_rows
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.runtime.kernel import Kernel, Operands, Result, Rows
from mvjax._src.ops.runtime.problems import is_second_pass, kind_of_problem, ranks_classes


@dataclasses.dataclass(frozen=True)
class Planner(Generic[Operands, Rows, Result]):
    """Chooses among the kernels and the XLA configs of a pass, whose fields these are."""

    name: str
    kernels: tuple[Kernel[Operands, Rows, Result], ...]
    sums: bool

    def choices(self, chip: str | None = None) -> list[Choice]:
        """Every implementation and config for a GPU, or for ``chip`` alone; the default first."""
        forms: dict[str, tuple[Hashable, ...]] = {"xla": xla_configs.GPU_CANDIDATES}
        for_gpus = (kernel for kernel in self.kernels if kernel.name != "native")
        forms |= {k.name: k.configs for k in for_gpus if chip is None or k.runs_on(chip)}
        return [Choice(self.name, form, config) for form in forms for config in forms[form]]

    def kernel(self, name: str) -> Kernel[Operands, Rows, Result] | None:
        """The kernel of this name, if the pass has one."""
        return next((kernel for kernel in self.kernels if kernel.name == name), None)

    def plans(self, operands: Operands, rows: Rows) -> tuple[Plan, Plan]:
        """How the pass runs on a CPU, and how on a GPU."""
        wanted, few = options.current(), has_few_rows(rows)
        for choice in wanted.pinned:
            if choice.pass_name == self.name:
                kernel = self.kernel(choice.form)
                if kernel is None or kernel.supports(operands, rows):
                    return (Plan(*choice, "it is pinned"),) * 2
                reason = f"the pinned {kernel.name} kernel needs {kernel.needs}"
                return Plan(self.name, "xla", xla_configs.CPU, reason), self._default(reason)
        on_gpu = self._plan_for_gpu(operands, rows)
        if few and on_gpu.form == "xla" and wanted.products in ("auto", "float32"):
            on_gpu = Plan(self.name, "xla", xla_configs.SMALL, "few rows need no tuning")
        return self._plan_for_cpu(operands, rows), on_gpu

    def _plan_for_cpu(self, operands: Operands, rows: Rows) -> Plan:
        """The native kernel, unless there is a reason against it."""
        wanted, kernel = options.current(), self.kernel("native")
        if wanted.kernels not in ("auto", "native") or wanted.pinned:
            reason = "it was asked for"
        elif kernel is None:
            reason = "the pass has no native kernel"
        elif not kernel.runs_on("cpu"):
            reason = "the native kernels were not built: install mvjax again, with a C++ compiler"
            if wanted.kernels == "native":
                raise ValueError(f"kernels='native', but {reason}.")
        elif not kernel.supports(operands, rows):
            reason = f"the native kernel needs {kernel.needs}"
        else:
            reason = f"it is the faster on a CPU, and this one runs its {kernel.configs[0]} build"
            return Plan(self.name, kernel.name, kernel.configs[0], reason)
        config = xla_configs.SMALL if has_few_rows(rows) else xla_configs.CPU
        return Plan(self.name, "xla", config, reason)

    def _plan_for_gpu(self, operands: Operands, rows: Rows) -> Plan:
        """The implementation that the options ask for, or else a tuning record's."""
        wanted, chip = options.current(), target_chip()
        if wanted.kernels == "xla":
            return self._default("it was asked for")
        by_name = wanted.kernels not in ("auto", "native")
        kernel = self.kernel(wanted.kernels if by_name else "mosaic")
        if kernel is None and by_name:
            return self._default(f"the pass has no {wanted.kernels} kernel")
        if kernel is None or not (by_name or (wanted.fused and not self.sums)):
            return self._plan_by_tuning(operands, rows, chip)
        if kernel.runs_on(chip) and kernel.supports(operands, rows):
            return Plan(self.name, kernel.name, kernel.configs[0], "it was asked for")
        reason = f"the {kernel.name} kernel of {self.name} needs {kernel.needs}"
        if not by_name:
            plan = self._plan_by_tuning(operands, rows, chip)
            return plan._replace(reason=f"{reason}; and {plan.reason}")
        if is_second_pass(operands):
            return self._default(f"the {kernel.name} kernel does not serve a fit's second pass")
        if ranks_classes(operands):
            return self._default(f"the {kernel.name} kernel does not serve top_k")
        shapes = [f"{a.dtype}{list(a.shape)}" for a in jax.tree.leaves(rows)]
        raise ValueError(f"kernels={kernel.name!r}, but {reason}; got {shapes} on {chip}.")

    def _plan_by_tuning(self, operands: Operands, rows: Rows, chip: str) -> Plan:
        """The winner in a tuning record that covers this call, or else the default."""
        products, n = options.current().products, count_rows(rows)
        if chip == "cpu":
            return self._default("no GPU was in view while tracing")
        if chip.startswith("TPU"):
            return self._default("it is the only one for a TPU")
        if products != "auto" and not self.sums:
            return self._default(f"products={products!r} was asked for")
        if (problem := kind_of_problem(self.name, operands, rows)) is None:
            return self._default("the pass has no other implementation")
        if is_second_pass(operands):
            return self._default("a fit's rare second pass is not tuned")
        entries = jax.tree.leaves(rows)[0].size  # a chunk of host rows has enough, however wide
        if not isinstance(n, int) or (
            n < tuning_records.MIN_ROWS and entries < tuning_records.MIN_ENTRIES
        ):
            return self._default(
                f"tuning covers only batches of {tuning_records.MIN_ROWS:,} rows or more, or of "
                f"{tuning_records.MIN_ENTRIES:,} entries"
            )
        if not (winners := tuning_records.winners(chip)):
            setting = f"{chip} with JAX {jax.__version__}"
            return self._default(f"no tuning record covers {setting}: run `python -m mvjax.tune`")
        if (winner := winners.get(problem)) is None:
            return self._default(f"the tuning record does not cover {problem}")
        known = {(choice.form, repr(choice.config)): choice for choice in self.choices(chip)}
        if (choice := known.get((winner.form, winner.config))) is None:
            tuning_records.warn_ignored(
                f"the tuned implementation of {problem}", f"{chip} has no such one"
            )
            return self._default(
                "the tuning record names an implementation that this chip does not have"
            )
        if (kernel := self.kernel(choice.form)) and not kernel.supports(operands, rows):
            return self._default(f"the tuned {kernel.name} kernel needs {kernel.needs}")
        if choice == self.choices()[0]:
            return self._default(f"tuning on {chip} has found nothing both right and faster")
        gain = winner.default_seconds / winner.seconds
        return Plan(*choice, f"tuning on {chip} found it right, and {gain:.1f} times as fast")

    def _default(self, reason: str) -> Plan:
        """The XLA implementation for a GPU that has not been tuned."""
        return Plan(self.name, "xla", gpu_config(), reason)


def gpu_config() -> XlaConfig:
    return xla_configs.GPU._replace(products=options.current().products)


def has_few_rows(rows: PyTree) -> bool:
    return xla_configs.are_few(jax.tree.leaves(rows)[0])
