"""Rows mixed into others that have the same scatters, and that tell nothing but those.

Any orthogonal mixture of a class's rows has the class's scatter. The one chosen here lies along
the scatter's own axes, so all sets of rows with that scatter give the same one. It runs on the
host in float64, and never squares the rows, so small variances keep their digits.
"""

import numpy as np
from jaxtyping import Float

Rows = Float[np.ndarray, "n d"]
Shares = Float[np.ndarray, "k n"]


def mixed(rows: Rows, shares: Shares) -> tuple[Rows, Shares]:
    """Rows and shares that are functions of the k scatters Σᵢ shares[k, i]·uᵢuᵢᵀ, and give them.

    Rows that are left over are zero, and come last. If there are no such scatters, all is NaN.
    """
    largest = shares.max(0).astype(float)
    used = largest != 0
    if not (np.isfinite(rows[used]).all() and np.isfinite(shares).all() and (shares >= 0).all()):
        return np.full_like(rows, np.nan), np.full_like(shares, np.nan)
    eps = float(np.spacing(rows.dtype.type(1)))
    weighted, patterns = rows[used] * np.sqrt(largest[used, None]), shares[:, used] / largest[used]
    new_rows, new_shares, start = np.zeros_like(rows), np.zeros_like(shares), 0
    while len(weighted):  # rows can be mixed if their shares are in proportion
        pattern = patterns[:, np.lexsort(patterns.round(4))[0], None]
        alike = (np.abs(patterns - pattern) <= 4 * eps * pattern).all(0)
        axes = _along_axes(weighted[alike], eps)
        places = slice(start, start + len(axes))
        new_rows[places], new_shares[:, places] = axes, pattern
        weighted, patterns, start = weighted[~alike], patterns[:, ~alike], places.stop
    return new_rows, new_shares


def are_same(a: Rows, b: Rows) -> bool:
    """Whether each row of ``a`` is that of ``b``, but for what mixing it again would change."""
    tolerance = np.sqrt(np.spacing(a.dtype.type(1)))
    return bool((np.abs(a - b).max(1) <= tolerance * np.abs(b).max(1)).all())


def _along_axes(rows: Rows, eps: float) -> Rows:
    """The mixture along the principal axes, less those that hold only rounding error."""
    sizes = np.abs(rows).max(0)
    scaled = rows / np.where(sizes > 0, sizes, 1)
    lengths = np.linalg.norm(scaled, axis=0)
    # Uneven lengths for the columns break ties between axes, which the rows would otherwise break.
    uneven = 1 + np.arange(1, len(sizes) + 1) ** 2 * np.sqrt(2) % 1
    triangle = np.linalg.qr((scaled * (uneven / np.where(sizes > 0, lengths, 1))).T, mode="r")
    mixture = np.linalg.svd(triangle)[2]
    axes = mixture @ scaled
    is_real = (np.abs(axes) > (2 * eps + 32 * np.finfo(float).eps) * lengths).any(1)
    axes = axes[is_real]
    signs = np.where(axes @ (uneven / np.where(sizes > 0, lengths, 1)) < 0, -1, 1)
    return axes * signs[:, None] * sizes
