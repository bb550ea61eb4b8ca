"""The jobs that are tuned, with their sizes, most valuable first. Each is one kind of problem."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from mvjax._src.ops.affine import affine
from mvjax._src.ops.class_sums import class_sums
from mvjax._src.ops.distances import distances
from mvjax._src.ops.linear_decisions import linear_decisions
from mvjax._src.ops.runtime.dispatch import Pass
from mvjax.bench import samples
from mvjax.bench.jobs import Job
from mvjax.bench.samples import Case, Hardship, periodic
from mvjax.tune import float64

PASSES: dict[str, Pass] = {p.name: p for p in (distances, linear_decisions, affine, class_sums)}

_draw = functools.lru_cache(maxsize=4)(samples.draw)
_ALSO_CHECKED = {"scores": "distances", "proba": "log_proba"}


class Workload(NamedTuple):
    """A job, and the case at which it is timed."""

    job: Job
    case: Case

    @property
    def tolerance(self) -> float:
        """A fit's is under the 32 epsilons of noise that the rank rule always allows a scatter."""
        return 3e-6 if self.job.is_fit else 1e-5

    def odd_case(self) -> Case:
        """A small problem of the same kind, whose sizes fill no tile."""
        n, d, k = self.case[:3]
        period, repeats = n // self.case.repeats, min(self.case.repeats, 17)
        return periodic(repeats, (d * 5 // 8 - 3) | 1, (k * 2 // 3) | 1, period)

    def in_miniature(self) -> "Workload":
        """The workload at a size that an interpreter can run."""
        return self._replace(case=Case(61, min(self.case.d, 256), min(self.case.k, 3)))

    def arguments(self, case: Case, hardship: Hardship) -> tuple[Any, ...]:
        """The job's arguments, on the device."""
        return self.job.arguments(self._sample(case, hardship).on_device(case.repeats))

    def function(self, case: Case) -> Callable[..., dict[Job, Any]]:
        """The job's call; and where it is not timed, that of another output of the same problem."""
        other = self.job._replace(output=_ALSO_CHECKED.get(self.job.output, self.job.output))
        is_checked = case != self.case and other.pass_name == self.job.pass_name
        jobs = {self.job, other} if is_checked else {self.job}
        return lambda *arguments: {job: job.call(case.k, *arguments) for job in jobs}

    def error(self, results: dict[Job, Any], case: Case, hardship: Hardship) -> float:
        """The worst error in the results of :meth:`function`."""
        sample, on_host = self._sample(case, hardship), jax.device_get(results)
        return max(float64.error(job, on_host[job], sample, case.repeats) for job in results)

    def _sample(self, case: Case, hardship: Hardship) -> samples.Sample:
        return _draw(case._replace(shared=self.job.is_fit or self.job.kind == "linear"), hardship)


_MAIN_JOBS = {
    "quadratic-labels": Job("quadratic", "labels"),
    "quadratic-scores": Job("quadratic", "scores"),
    "covariance": Job("normal", "moments"),
    "linear-labels": Job("linear", "labels"),
    "log-density": Job("normal", "scores"),
    "quadratic-fit": Job("quadratic", "moments"),
    "linear-fit": Job("linear", "moments"),
    "quadratic-posteriors": Job("quadratic", "proba"),
    "least-squares": Job("least_squares", "moments"),
    "linear-posteriors": Job("linear", "proba"),
    "linear-scores": Job("linear", "scores"),
    "naive-bayes-labels": Job("naive_bayes", "labels"),
    "naive-bayes-fit": Job("naive_bayes", "moments"),
}


def _main_jobs(d: int, repeats: int, suffix: str = "") -> dict[str, Workload]:
    return {
        name + suffix: Workload(job, periodic(repeats, d, 16 if job.has_classes else 1))
        for name, job in _MAIN_JOBS.items()
    }


_MANY_CLASSES = periodic(65, 768, 1000)

WORKLOADS = {
    **_main_jobs(64, 1029),
    "many-labels-768": Workload(Job("linear", "labels"), _MANY_CLASSES),
    **_main_jobs(512, 65, "-512"),
    "many-posteriors-768": Workload(Job("linear", "proba"), _MANY_CLASSES),
    "many-distances-768": Workload(Job("linear", "distances"), _MANY_CLASSES),
    **_main_jobs(128, 515, "-128"),
}
