"""Types of the host side: what users may pass before it is checked, and what it then becomes."""

from typing import TypeAlias

import jax
import numpy as np
import numpy.typing as npt

NumpyOrJax: TypeAlias = np.ndarray | jax.Array
"""An array on the host, perhaps a memory map, or on a device."""

RowsLike: TypeAlias = npt.ArrayLike
"""n × d rows as a user gives them: an array, a data frame or nested lists."""

LabelsLike: TypeAlias = npt.ArrayLike
"""Class labels as a user gives them: numbers or strings, in an array, a series or a list."""

NumbersLike: TypeAlias = npt.ArrayLike
"""One number or several as a user gives them, such as weights, priors or targets."""
