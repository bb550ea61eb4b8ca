"""The pass of linear decisions on a CPU's vector units."""

from jaxtyping import Array

from mvjax._src.core.dtypes import cast_floats, working_dtype
from mvjax._src.ops.distances import cpu as distances
from mvjax._src.ops.linear_decisions.reference import LinearClasses
from mvjax._src.ops.runtime.cpu_kernels import cpu_kernel


def run(linear: LinearClasses, X: Array, config: str) -> Array:
    """The distances kernel, with slopes that it need not solve for."""
    linear = cast_floats(linear, working_dtype(linear, X))
    return distances.score_by_slopes(linear.classes, linear.centre, linear.slopes, X, config)


KERNEL = cpu_kernel(run, lambda linear, X: distances.supports(linear.classes, X), distances.NEEDS)
