"""What a kernel tells the dispatcher about itself."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Operands = TypeVar("Operands")
Rows = TypeVar("Rows")
Result = TypeVar("Result")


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
