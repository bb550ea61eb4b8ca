"""What the counting pass takes, and what it computes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mvjax._src.core.checks import Policy
from mvjax._src.core.dtypes import working_dtype
from mvjax._src.core.records import Struct, static
from mvjax._src.linalg.arithmetic import matmul
from mvjax._src.ops.runtime.batch import Batch


class TableLayout(Struct):
    """A table's shape: a row for each class, and so many columns for each feature."""

    n_classes: int = static()
    n_categories: tuple[int, ...] = static()
    binary: bool = static()
    missing: Policy = static(default="error")  # whether a NaN fails its row, or is left out

    @property
    def width(self) -> int:
        """How many columns the table has."""
        return sum(self.n_categories)

    def is_known(self, x: Array) -> Bool[Array, "n d"]:
        """Whether each entry has a place in the table."""
        if self.binary:
            return (x >= 0) & (x <= 1)
        code, sizes = x.astype(jnp.int32), np.array(self.n_categories, np.int32)[None]
        return (code >= 0) & (code < sizes) & (code.astype(x.dtype) == x)

    def is_gap(self, x: Array) -> Bool[Array, "n d"]:
        """Whether each entry is a NaN that is to be left out."""
        return jnp.isnan(x) & (self.missing == "marginalize")

    def columns(self, x: Array) -> Int[Array, "n d"]:
        """Each categorical entry's column, or one past the end if it has none."""
        column = x.astype(jnp.int32) + first_columns(self.n_categories)[None]
        return jnp.where(self.is_known(x), column, self.width)

    def binary_shares(self, x: Array) -> tuple[Float[Array, "n d"], Float[Array, "n d"]]:
        """How far each binary entry counts as 0, and how far as 1."""
        known = self.is_known(x)
        return jnp.where(known, 1 - x, 0), jnp.where(known, x, 0)

    def indicators(self, x: Array) -> Float[Array, "n columns"]:
        """For references: how far each row counts toward each column."""
        if self.binary:
            return lax.collapse(jnp.stack(self.binary_shares(x), 2), 1)
        return jax.nn.one_hot(self.columns(x), self.width, dtype=working_dtype(x)).sum(1)


class CategoryCounts(NamedTuple):
    """Each class's weight, its weight in each column, and each feature's entries with no column."""

    weight: Float[Array, " k"]
    table: Float[Array, "k columns"]
    strays: Float[Array, " d"]


def first_columns(n_categories: tuple[int, ...]) -> np.ndarray:
    """The table column of each feature's first category."""
    return np.cumsum((0, *n_categories[:-1]), dtype=np.int32)


def run(layout: TableLayout, batch: Batch) -> CategoryCounts:
    members = batch.class_weights(layout.n_classes, working_dtype(batch.X))
    table = matmul(members.T, layout.indicators(batch.X))
    return CategoryCounts(members.sum(0), table, count_strays(layout, batch.X, members.sum(1)))


def count_strays(layout: TableLayout, x: Array, w: Array) -> Float[Array, " d"]:
    return (~(layout.is_known(x) | layout.is_gap(x)) & (w != 0)[:, None]).astype(w.dtype).sum(0)
