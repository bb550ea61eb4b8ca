"""Time mvjax beside plain JAX and each installed peer, on the device that JAX finds.

``python -m mvjax.bench`` does so on generated rows of a size that you choose.
"""

from mvjax.bench.comparison import compare
from mvjax.bench.report import Report

__all__ = ["Report", "compare"]
