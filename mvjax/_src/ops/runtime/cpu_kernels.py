"""What every pass's `cpu.py` shares. The kernels themselves are in `mvjax/_src/native`."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
from jaxtyping import Array

from mvjax._src.native import calls
from mvjax._src.native.library import instruction_sets
from mvjax._src.ops.runtime.kernel import Kernel, Operands, Result, Rows
from mvjax._src.ops.runtime.outputs import Nearest, Output, Ranking, Top

MAX_TOP_K = 32
"""Each rank costs a kernel one more look at every class, so beyond this XLA's sort is quicker."""


def cpu_kernel(
    run: Callable[[Operands, Rows, str], Result],
    supports: Callable[[Operands, Rows], bool],
    needs: str,
) -> Kernel[Operands, Rows, Result]:
    """A native kernel. Its configs are the instruction sets that this machine can run.

    It should decline what XLA does faster, since on a CPU it is the default.
    """
    return Kernel(
        name="native",
        needs=f"rows of float32, float64, uint8, int32 or int64, {needs}",
        supports=supports,
        runs_on=lambda chip: chip == "cpu" and bool(instruction_sets()),
        configs=instruction_sets(),
        run=run,
    )


def can_read(X: Array) -> bool:
    """Whether a kernel can read these rows where they lie. To convert them would take a copy."""
    is_exported = any(map(jax.export.is_symbolic_dim, X.shape))
    return X.dtype in calls.ROW_TYPES and not is_exported and X.shape[1] > 0


def can_give(output: object) -> bool:
    """Whether a scoring kernel gives this output."""
    return not isinstance(output, Top) or output.k <= MAX_TOP_K


# Any: an array for every output but "nearest" and Top.
def score(
    instruction_set: str,
    X: Array,
    model: calls.Model,
    output: Output | Literal["values", "squared_norms"],
    *,
    skip_missing: bool = False,
) -> Any:
    """The ``output`` of the ``model``'s scores."""
    call = functools.partial(calls.score, instruction_set, X, model, skip_missing=skip_missing)
    if isinstance(output, Top):
        log_proba, labels = call("top", top=output.k)
        return Ranking(labels, log_proba)
    values, labels = call(output)
    match output:
        case "nearest":
            return Nearest(labels[:, 0], values[:, 0])
        case "labels":
            return labels[:, 0]
        case "log_total" | "squared_norms":
            return values[:, 0]
    return values
