"""Which floating-point type a computation runs in."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

Tree = TypeVar("Tree")


def working_dtype(*trees: object) -> np.dtype:
    """The widest float type in ``trees``, at least float32; JAX's default if they hold no float."""
    sizes = [
        leaf.dtype.itemsize
        for leaf in jax.tree.leaves(trees)
        if jnp.issubdtype(leaf.dtype, jnp.floating) and not getattr(leaf, "weak_type", False)
    ]
    return jnp.dtype(f"float{8 * max(4, *sizes)}") if sizes else jnp.result_type(float)


def cast_floats(tree: Tree, dtype: DTypeLike) -> Tree:
    """``tree`` with its floating-point arrays in ``dtype``, and its other arrays as they were."""
    return jax.tree.map(
        lambda a: a.astype(dtype) if jnp.issubdtype(a.dtype, jnp.floating) else a, tree
    )


def promote(parameters: Tree, x: Array) -> tuple[Tree, Array]:
    """A model's parameters and some rows, both in the type that they are computed in."""
    dtype = working_dtype(x, parameters)
    return cast_floats(parameters, dtype), x.astype(dtype)


def epsilon(array: Array) -> float:
    """The spacing of floats near 1, in the type of ``array``."""
    return float(jnp.finfo(array.dtype).eps)
