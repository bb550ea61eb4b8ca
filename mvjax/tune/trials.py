"""What the worker does: check one implementation and config against float64, and time it."""

import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from mvjax._src.core import options
from mvjax._src.core.options import Choice
from mvjax._src.core.plans import marking_plans, plans_in
from mvjax.bench.samples import Case, Hardship
from mvjax.bench.timing import IN_FLIGHT, warm_calls
from mvjax.tune.workloads import PASSES, Workload

WRONG = "WRONG"
"""How the note of an implementation that disagrees with float64 begins."""


class Outcome(NamedTuple):
    """A trial's result. It has ``seconds`` only if it passed every check, and was fast enough."""

    note: str
    problem: str = ""
    seconds: float | None = None


def trial(job: Workload, choice: Choice, seconds_to_beat: float | None, rehearsal: bool) -> Outcome:
    """Check and time ``choice`` on the job; and if it is fast enough, check it on hard inputs.

    Args:
        job: The call to make.
        choice: The implementation and config to make it with.
        seconds_to_beat: None for the default implementation, which is the yardstick.
        rehearsal: Whether to run Pallas kernels in the interpreter, and make every check.
    """
    with options.pinned(_interpreted(choice) if rehearsal else choice), jax.enable_x64(False):
        arguments = _timed_arguments(job)
        run, problem = _compile(job, job.case, choice, arguments)
        if run is None:
            return Outcome("does not serve this job")
        error = job.error(run(*arguments), job.case, "none")
        # A rehearsal's times mean nothing, so it takes none, and every implementation counts as
        # faster.
        if rehearsal:
            seconds, speed = seconds_to_beat or 1.0, "not timed"
        else:
            seconds = statistics.median(warm_calls(lambda: run(*arguments), 0.2, IN_FLIGHT))
            speed = f"{seconds * 1e3:.3g} ms"
        if error <= job.tolerance:
            if seconds_to_beat is not None and seconds > seconds_to_beat:
                return Outcome(f"no faster: {speed}, error {error:.0e}")
            hard_error = _error_on_hard_inputs(job, choice, problem)
            if hard_error is None and seconds_to_beat is not None:
                return Outcome("not checked: it does not serve odd sizes")
            error = max(error, hard_error or 0)
    if not error <= job.tolerance:
        return Outcome(f"{WRONG}: error {error:.0e}, where {job.tolerance:.0e} is allowed")
    verdict = "the default" if seconds_to_beat is None else "right"
    return Outcome(f"{verdict}: {speed}, error {error:.0e}", problem, seconds)


def _error_on_hard_inputs(job: Workload, choice: Choice, problem: str) -> float | None:
    """The worst error at odd sizes; None if another implementation or problem has those."""
    case, hardships = job.odd_case(), list[Hardship](["offset", "far class"])
    arguments = {hardship: job.arguments(case, hardship) for hardship in hardships}
    run, odd_problem = _compile(job, case, choice, arguments["offset"])
    if run is None or odd_problem != problem:
        return None
    return max(job.error(run(*arguments[each]), case, each) for each in hardships)


def _compile(
    job: Workload, case: Case, choice: Choice, arguments: tuple[Any, ...]
) -> tuple[Callable[..., Any] | None, str]:
    """The job's program, or None if the chosen implementation gave way; and its problem."""
    with marking_plans():
        traced = jax.jit(job.function(case)).trace(*arguments)
    ours = [plan for plan in plans_in(traced.jaxpr) if plan.pass_name == choice.pass_name]
    (problem,) = {str(plan.problem) for plan in ours}
    served = all(plan.form == choice.form for plan in ours)
    return traced.lower().compile() if served else None, problem


@functools.lru_cache(maxsize=1)
def _timed_arguments(job: Workload) -> tuple[Any, ...]:
    return job.arguments(job.case, "none")


def _interpreted(choice: Choice) -> Choice:
    kernel = PASSES[choice.pass_name].planner.kernel(choice.form)
    if kernel is None or not kernel.needs_cuda:
        return choice
    from jax.experimental.pallas import mosaic_gpu

    config: Any = choice.config
    # The interpreter simulates every thread block, and gives each warpgroup a thread of its own.
    smallest = {"blocks": 1, "workers": 2, "warpgroups": 1}
    grid = {field: size for field, size in smallest.items() if field in config._fields}
    interpret = mosaic_gpu.InterpretGPUParams()  # type: ignore[attr-defined, unused-ignore]
    return choice._replace(config=config._replace(interpret=interpret, **grid))
