"""Features that make a linear model fit curves."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Real

from mvjax._src.core import checks
from mvjax._src.core.compiled import compiled


@compiled("degree")
def polynomial_features(X: Real[ArrayLike, "n *d"], degree: int) -> Float[Array, "n p"]:
    """Every monomial of degree 1 to ``degree``, in scikit-learn's order.

    Args:
        X: n × d rows, or a vector for one feature.
        degree: The highest total power.

    Returns:
        A column for each monomial. None is constant, since :func:`fit` has an intercept.

    >>> mv.regression.polynomial_features([[2.0, 3.0]], 2).tolist()
    [[2.0, 3.0, 4.0, 6.0, 9.0]]
    """
    X = _columns(X)
    checks.whole_number("degree", degree, 1)
    n, d = X.shape
    shape = n, math.comb(d + degree, degree) - 1
    checks.size_limit("The expansion", shape, X.dtype, "Lower the degree, expand a batch at a time")
    # Each monomial is one of the degree below, times a feature no earlier than its last.
    powers, last = [X], np.arange(d)
    for _ in range(degree - 1):
        parent = np.repeat(np.arange(len(last)), d - last)
        last = np.arange(len(parent)) - np.cumsum(d - last)[parent] + d
        powers.append(powers[-1][:, parent] * X[:, last])
    return jnp.concatenate(powers, axis=1)


@compiled("functions")
def basis_features(
    X: Real[ArrayLike, "n *d"], functions: Sequence[Callable[[Array], Array]]
) -> Float[Array, "n p"]:
    """The values of some functions of the rows, side by side.

    Args:
        X: n × d rows, or a vector for one feature.
        functions: Each takes n × d rows, and returns n or n × m values.

    Returns:
        The columns of each function in turn.

    >>> mv.regression.basis_features([0.0], [jnp.sin, jnp.exp]).tolist()
    [[0.0, 1.0]]
    """
    X = _columns(X)
    parts = [jnp.asarray(function(X), X.dtype) for function in functions]
    if not parts or any(part.ndim not in (1, 2) or len(part) != len(X) for part in parts):
        raise ValueError(
            f"Expected one function or more, each giving {len(X)} rows; "
            f"got shapes {[part.shape for part in parts]}."
        )
    return jnp.column_stack(parts)


def _columns(X: ArrayLike) -> Array:
    (X,) = checks.floats(X=X)
    return checks.rows(X[:, None] if X.ndim == 1 else X)
