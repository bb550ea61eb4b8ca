"""One class of a classifier, as a normal."""

from jax.typing import ArrayLike
from jaxtyping import Int

from mvjax._src.core import checks, faults
from mvjax._src.core.compiled import compiled, staged
from mvjax._src.core.positions import check_positions, from_start
from mvjax._src.linalg.arithmetic import from_diagonal
from mvjax._src.linalg.structures import Diagonal, Full
from mvjax._src.models.discriminant.kinds import check_has_covariance
from mvjax._src.models.discriminant.record import Discriminant
from mvjax._src.models.discriminant.scores import as_densities
from mvjax._src.models.gaussian.record import Gaussian, with_nan_if_faulty


@staged()
def component(model: Discriminant, k: int | Int[ArrayLike, ""]) -> Gaussian:
    """The normal p(x | k) of one class, as regularised, with no new factorisation.

    Args:
        model: A classifier of any kind that has a covariance.
        k: The class's position, as in ``model.means[k]``: for a wrapper's ``model_``, that of its
            label in ``classes_``. It may be traced, and then sets the status if it is out of range.

    Returns:
        The normal. That of a class with no rows has the mean of all rows.

    >>> mv.discriminant.component(mv.discriminant.fit(X, y, 3), 1).covariance.shape
    (4, 4)
    """
    checks.not_a_stack(model)
    check_has_covariance(model.kind)
    check_positions("k", k, len(model.means), ndim=0)
    return _component(model, k)


@compiled()
def _component(model: Discriminant, k: ArrayLike) -> Gaussian:
    label, outside = from_start(k, len(model.means))
    structure = as_densities(model).structure
    structure = structure.of_class(label[None] % len(structure))  # a stack of one
    null_space = model.null_space
    if isinstance(structure, Diagonal):
        shape, dtype = model.centre.shape * 2, model.centre.dtype
        checks.size_limit("The covariance", shape, dtype, "Use model.covariances")
        null_space = from_diagonal((structure.scales[0] == 0).astype(dtype))
        structure = Full.from_whiteners(
            from_diagonal(structure.values), from_diagonal(structure.scales)
        )
    fault = faults.first(model.fault, outside)
    return Gaussian(
        mean=model.means[label],
        structure=with_nan_if_faulty(structure, fault),
        null_space=null_space,
        noise=model.noise,
        is_plain=model.is_plain[label],
        fault=fault,
    )
