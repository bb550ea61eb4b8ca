"""The coarse kinds of problem by which tuning records are kept.

An implementation that was right and fast on one problem is trusted on the others of its kind, and
on no other. The passes import the dispatcher, which imports this module, so their operands are
typed as Any.
"""

from typing import Any

import jax

from mvjax._src.ops.runtime.outputs import Top

_OUTPUT_FAMILIES = {
    "distances": "scores",
    "log_total": "scores",
    "log_proba": "posteriors",
    "proba": "posteriors",
}


def kind_of_problem(pass_name: str, operands: Any, rows: Any) -> str | None:
    """Name the kind of a call from its shapes and types; None if its pass is never tuned."""
    match pass_name:
        case "distances":
            structure = type(operands.covariances).__name__.lower()
            structure = f"shared {structure}" if operands.share_a_covariance else structure
            words = [structure, _family(operands.output), _count(len(operands.means), "class")]
        case "linear_decisions":
            words = [_family(operands.classes.output), _count(len(operands.slopes), "class")]
        case "affine":
            words = [_family(operands.output), _count(operands.matrix.shape[1], "column")]
            words += ["missing values"] * operands.skip_missing
        case "class_sums":
            words = ["diagonal" if operands.diagonal else "full"]
            words += ["pooled"] * (operands.pooled and len(operands.centres) > 1)
            words += [_count(len(operands.centres), "class")]
            words += ["soft labels"] * rows.is_soft
            words += ["many targets" if operands.n_targets else "targets"] * (
                rows.targets is not None
            )
            words += ["second pass"] * is_second_pass(operands)
        case _:
            return None
    X = jax.tree.leaves(rows)[0]
    return f"{pass_name}({', '.join([*words, _width(X.shape[1]), str(X.dtype)])})"


def is_second_pass(operands: object) -> bool:
    """Whether these operands are for a fit's rare second pass, which ``jit`` traces regardless."""
    return getattr(operands, "preconditioner", None) is not None


def ranks_classes(operands: Any) -> bool:
    """Whether these operands ask for each row's best few classes, which no GPU kernel finds."""
    return isinstance(getattr(getattr(operands, "classes", operands), "output", None), Top)


def _family(output: str | Top) -> str:
    return "rankings" if isinstance(output, Top) else _OUTPUT_FAMILIES.get(output, output)


def _count(count: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"1 {noun}" if count == 1 else f"2-64 {plural}" if count <= 64 else f"65+ {plural}"


def _width(d: int) -> str:
    for low, high in (0, 16), (17, 64), (65, 128):
        if d <= high:
            return f"{low}-{high} features"
    return "129+ features"
