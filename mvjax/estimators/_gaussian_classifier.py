"""What the Gaussian classifiers share: class moments, and a model that is fitted to them."""

import functools

from mvjax import discriminant, moments
from mvjax._src.core.checks import PerClass
from mvjax._src.io.host_types import NumbersLike
from mvjax._src.io.staging import HostBatch
from mvjax._src.linalg.low_rank import LowRank
from mvjax._src.models.discriminant.host_fit import fit_on_host
from mvjax._src.models.discriminant.kinds import Kind, moments_needed
from mvjax._src.solvers.regularisation import Regularisation
from mvjax._src.solvers.wide import WideScatter, full_moments
from mvjax.estimators._explanations import ExplanationsMixin
from mvjax.estimators._warnings import warn, warn_if_unresolved, warn_of_small_weights


class GaussianClassifier(ExplanationsMixin):
    """A classifier of class moments, which it holds as ``moments_``."""

    _functions = discriminant
    priors: NumbersLike | None
    _wide_scatter_: WideScatter  # after a low-rank fit, in place of d × d moments

    @functools.cached_property
    def moments_(self) -> moments.Moments:
        """The class moments. After a low-rank fit, they are formed only when they are wanted."""
        if "_wide_scatter_" not in vars(self):
            raise AttributeError(f"This {type(self).__name__} has no moments_: call fit first.")
        with self._precision_scope():
            return full_moments(self._wide_scatter_)

    def _add_moments(self, rows: HostBatch, **form: bool) -> None:
        """Merge the class moments of ``rows`` into ``moments_``."""
        self._form_moments()
        self._merge_into("moments_", self._moments_of(rows, len(self.classes_), **form))

    def _form_moments(self) -> None:
        """After a low-rank fit, hold ``moments_`` as any other fit does, ready to change."""
        if "_wide_scatter_" in vars(self):
            self.__dict__.update(moments_=self.moments_)
            del self._wide_scatter_

    def _fit_model(
        self,
        rows: HostBatch | None,
        summary: moments.Moments | None,
        kind: Kind,
        options: Regularisation,
        *,
        final: bool,
        floor: float = 1e-4,
        standardise: bool = False,
    ) -> PerClass | str | None:
        """Fit ``model_`` to ``rows``, their moments or both, and return the shrinkage used."""
        k, priors = len(self.classes_), self._validate_priors(self.priors)
        fit = fit_on_host(
            rows, summary, k, kind, priors, options, floor=floor, standardise=standardise
        )
        self._raise_if_faulty(fit.moments)
        if rows is not None and isinstance(fit.model.structure, LowRank):
            self._wide_scatter_ = WideScatter.behind(fit.model.structure, fit.moments, rows)
        elif summary is None:
            self.moments_ = fit.moments
        if standardise or isinstance(options.shrinkage, str):
            warn_of_small_weights(fit.moments)
        if fit.floor:
            warn(
                "There is zero variance within classes in a direction where their means differ, as "
                "when features outnumber rows, or partial_fit cannot resolve it. Each column gains "
                f"{fit.floor:g} of its overall variance, so probabilities will be overconfident: "
                "prefer to set shrinkage."
            )
        self._set_model(fit.model, final=final)
        if rows is None and not moments_needed(kind).diagonal:
            warn_if_unresolved(fit.model, fit.moments, fit.model.whiteners)
        return fit.shrinkage

    def _rows_or_moments(
        self, rows: HostBatch, *, final: bool, **form: bool
    ) -> tuple[HostBatch | None, moments.Moments | None]:
        """What to fit from: ``rows`` if they are ``final``, or ``moments_`` with them added."""
        if final:
            return rows, None
        self._add_moments(rows, read_once=True, **form)
        return None, self.moments_
