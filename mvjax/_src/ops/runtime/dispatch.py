"""The one place that decides which implementation of a pass runs, and with which config."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import jax
from jax import lax
from jaxtyping import PyTree

from mvjax._src.core import options
from mvjax._src.core.options import Choice, Plan, target_chip
from mvjax._src.core.transforms import (
    varying_like,
    vmap_where,
    with_jvp,
    with_present_options,
    with_vmap,
)
from mvjax._src.native.lowering import on_this_cpu
from mvjax._src.ops.runtime import config as xla_configs
from mvjax._src.ops.runtime import tuning_records
from mvjax._src.ops.runtime.blocks import add, count_rows
from mvjax._src.ops.runtime.config import XlaConfig
from mvjax._src.ops.runtime.problems import is_second_pass, kind_of_problem, ranks_classes
from mvjax._src.ops.runtime.shards import on_shards

Operands = TypeVar("Operands")
Rows = TypeVar("Rows")
Result = TypeVar("Result")

_MOST_SLICED = 2**21


@dataclasses.dataclass(frozen=True)
class Kernel(Generic[Operands, Rows, Result]):
    """A faster implementation for some shapes and chips. It needs no rule for `grad` or `vmap`.

    Attributes:
        name: What ``options(kernels=)`` calls it.
        needs: What ``supports`` demands, in words, for the error when it is named in vain.
        supports: Whether it can serve these operands and rows, judged by their shapes and types.
        runs_on: Whether it can run on the chip of this name.
        configs: Its tilings or instruction sets, the default first.
        run: ``run(operands, rows, config)``, on one device's rows.
    """

    name: str
    needs: str
    supports: Callable[[Operands, Rows], bool]
    runs_on: Callable[[str], bool]
    configs: tuple[Hashable, ...]
    run: Callable[..., Result]

    @property
    def needs_cuda(self) -> bool:
        """Whether it is Pallas code for CUDA. The configs of such code have ``interpret``."""
        return any(hasattr(config, "interpret") for config in self.configs)


@dataclasses.dataclass(frozen=True)
class Pass(Generic[Operands, Rows, Result]):
    """A computation over rows, in all its implementations.

    Attributes:
        reference: A few plain lines that define the result. Tests hold every implementation to
            them.
        xla: The implementation that runs everywhere, and supplies every implementation's
            derivatives and batching.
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

    def __call__(self, operands: Operands, rows: Rows) -> Result:
        """Run the pass on each device's share of ``rows``."""
        return on_shards(self._on_one_device, operands, rows, add if self.sums else None)

    def at_points(self, operands: Operands, X: jax.Array) -> Result:
        """Run the pass on one point, or on points with any leading axes, which the result keeps."""
        if X.ndim == 2:
            return self(operands, X)  # type: ignore[arg-type]
        result = self(operands, X.reshape(-1, X.shape[-1]))  # type: ignore[arg-type]
        return jax.tree.map(lambda a: a.reshape(X.shape[:-1] + a.shape[1:]), result)

    def choices(self, chip: str | None = None) -> list[Choice]:
        """Every implementation and config for a GPU, or for ``chip`` alone; the default first."""
        forms: dict[str, tuple[Hashable, ...]] = {"xla": xla_configs.GPU_CANDIDATES}
        for_gpus = (kernel for kernel in self.kernels if kernel.name != "native")
        forms |= {k.name: k.configs for k in for_gpus if chip is None or k.runs_on(chip)}
        return [Choice(self.name, form, config) for form in forms for config in forms[form]]

    def kernel(self, name: str) -> Kernel[Operands, Rows, Result] | None:
        """The kernel of this name, if the pass has one."""
        return next((kernel for kernel in self.kernels if kernel.name == name), None)

    def _on_one_device(self, operands: Operands, rows: Rows) -> Result:
        on_cpu, on_gpu = self._plans(operands, rows)
        if options.current().marks_plans:
            plan = on_cpu if target_chip() == "cpu" else on_gpu
            problem = kind_of_problem(self.name, operands, rows)
            rows = options.marked(rows, plan._replace(problem=problem))
        if on_cpu[:3] == on_gpu[:3] or (on_cpu.form == "native" and target_chip() == "cpu"):
            return self._implementation(on_cpu.form, on_cpu.config)(operands, rows)
        # The platform is known only when the program is lowered.
        cpu, gpu = (self._implementation(plan.form, plan.config) for plan in (on_cpu, on_gpu))
        if (kernel := self.kernel(on_gpu.form)) and kernel.needs_cuda:
            elsewhere = self._implementation("xla", xla_configs.GPU)
            return lax.platform_dependent(operands, rows, cpu=cpu, cuda=gpu, default=elsewhere)
        return lax.platform_dependent(operands, rows, cpu=cpu, default=gpu)

    def _plans(self, operands: Operands, rows: Rows) -> tuple[Plan, Plan]:
        """How the pass runs on a CPU, and how on a GPU."""
        wanted, few = options.current(), _are_few(rows)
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
        config = xla_configs.SMALL if _are_few(rows) else xla_configs.CPU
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
            return self._default("the pass has no other form")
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
                f"the tuned implementation of {problem}", f"{chip} has no such form"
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
        return Plan(self.name, "xla", _gpu_config(), reason)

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
    if _are_few(args[-1]):
        return varying_like(function(*args, xla_configs.SMALL), args)
    cpu, gpu = (functools.partial(function, config=c) for c in (xla_configs.CPU, _gpu_config()))
    return varying_like(lax.platform_dependent(*args, cpu=cpu, default=gpu), args)


def _gpu_config() -> XlaConfig:
    return xla_configs.GPU._replace(products=options.current().products)


def _are_few(rows: PyTree) -> bool:
    return xla_configs.are_few(jax.tree.leaves(rows)[0])
