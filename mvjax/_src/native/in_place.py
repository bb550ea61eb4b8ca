"""Letting a kernel read NumPy's rows where they lie.

XLA borrows an array only if it starts on a 64-byte boundary, and NumPy's large arrays never do. To
copy them takes as long as most passes. The kernels need no alignment, so where only a kernel reads
the rows, XLA is lent the memory from the boundary before them, and the kernel skips the difference.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jaxtyping import PyTree

from mvjax._src.core.records import Struct, static

_ALIGNMENT = 64

# The primitives that only call a jaxpr on their operands, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "on_this_cpu": "kernel",
}


class NeedsCopyError(Exception):
    """Something other than a kernel reads the rows."""


class _Rows(Struct):
    memory: np.ndarray
    skip: int = static()


def call_in_place(program: ClosedJaxpr, X: np.ndarray, *others: np.ndarray) -> list[jax.Array]:
    """The results of ``program(X, *others)`` on a CPU, with no copy of the row-major ``X``.

    Raises:
        NeedsCopyError: If XLA's own code would read ``X``.
    """
    skip = X.ctypes.data % _ALIGNMENT // X.itemsize
    # What precedes X in its first cache line is on the same page, so it can be read too.
    boundary = np.lib.stride_tricks.as_strided(X, (2,), (-skip * X.itemsize,))[1:]
    memory = np.lib.stride_tricks.as_strided(boundary, (1, skip + X.size), (0, X.itemsize))
    return jax.block_until_ready(_evaluate(program, [_Rows(memory=memory, skip=skip), *others]))


def _evaluate(program: ClosedJaxpr, args: Sequence[PyTree]) -> list[jax.Array]:
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *args], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        results = _apply(equation, read(equation.invars))
        values.update(zip(equation.outvars, jax.tree.leaves(results), strict=True))
    if any(isinstance(result, _Rows) for result in read(jaxpr.outvars)):
        raise NeedsCopyError
    return read(jaxpr.outvars)


_evaluate_compiled: Callable[..., list[jax.Array]] = jax.jit(_evaluate, static_argnums=0)


def _apply(equation: JaxprEqn, operands: list[Any]) -> PyTree:
    primitive, params = equation.primitive, equation.params
    places = [i for i, operand in enumerate(operands) if isinstance(operand, _Rows)]
    if not places:
        return primitive.bind(*operands, **primitive.get_bind_params(params))
    if primitive.name in _CALLS:
        return _evaluate_compiled(params[_CALLS[primitive.name]], operands)
    if primitive.name == "slice" and params["limit_indices"][0] == 1:  # a look at the first row
        (rows,), d = operands, equation.invars[0].aval.shape[1]  # type: ignore[attr-defined]
        return primitive.bind(rows.memory[:, rows.skip : rows.skip + d], **params)
    if places != [0] or not params.get("target_name", "").startswith("mvjax_"):
        raise NeedsCopyError
    rows, *model = operands
    settings = dict(params["attributes"]) | {"skip": np.int64(rows.skip)}
    return primitive.bind(rows.memory, *model, **params | {"attributes": tuple(settings.items())})
