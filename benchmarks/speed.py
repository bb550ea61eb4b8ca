"""Time every job beside its peers, on whatever device is present.

    python -m benchmarks.speed [--publish | --quick] [section ...]

``--publish`` rewrites the manual's tables and its chart. ``--quick`` gives the
standard section one short turn, for a rough figure.
"""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import batches, kernels, methods, peers, plain, scale, shapes, targets, training
from benchmarks.harness import (
    DOCS,
    TURNS,
    device_limits,
    difference,
    environment,
    measure,
    ms,
    publish,
    small,
    speed_up,
    table,
)
from benchmarks.jobs import JOBS, STANDARD, TIMED, Case, data

GRID = [
    Case(10_000, 64, 16),
    Case(10_001, 4, 2),
    Case(1_000_003, 4, 2),
    Case(100_003, 64, 16, uneven=True),
    Case(400_003, 64, 16, uneven=True),
    Case(100_003, 64, 16, "float64"),
    Case(10_000, 1024, 2),
    Case(50_000, 16, 1000),
]


def race(name: str, case: Case, *, wrapper: bool, budget: float) -> dict[str, Any]:
    """Time mvjax and each peer on one job, and check that they agree."""
    job, run = JOBS[name], JOBS[name].bind(case)
    X, y, p = jax.tree.map(np.array, data(case))
    ours = measure(run, budget=budget)
    expected = job.answer(ours.result)
    result = {"mvjax": ours.warm, "compile": ours.compile, "peers": {}, "differs": 0.0}
    for peer, contender in peers.contenders(name, X, y, p, run.args[0]).items():
        if wrapper or peer != peers.WRAPPER:
            timing = measure(contender.run, budget=budget)
            result["differs"] = max(
                result["differs"], difference(contender.answer(timing.result), expected)
            )
            (result if peer == peers.WRAPPER else result["peers"])[peer] = timing.warm
    if not result["differs"] < 1e-3:
        raise RuntimeError(f"{name} at {case} differs from a peer by {result['differs']}.")
    return result


def standard(*, chart: bool, quick: bool) -> str:
    """The standard case, with each job's share of what the device can do."""
    X, y, p = data(STANDARD)
    turns, budget = (1, 0.3) if quick else (TURNS, 0.4)
    lines, bars = [], {}
    rounds, rates = [], []
    for _ in range(turns):
        rounds.append({name: race(name, STANDARD, wrapper=True, budget=budget) for name in TIMED})
        rates.append(device_limits())
    best = jax.tree.map(lambda *seconds: min(seconds), *rounds)
    limits = jax.tree.map(lambda *rate: max(rate), *rates)
    for name in TIMED:
        result, label = best[name], name.replace("_", " ")
        ours, wrapper = result["mvjax"], result[peers.WRAPPER]
        seconds, peer = min((seconds, peer) for peer, seconds in result["peers"].items())
        bars[label] = seconds / ours, peer
        over_plain = "none"
        if hasattr(plain, name):
            with jax.default_matmul_precision("highest"):
                run = jax.jit(functools.partial(getattr(plain, name), jnp))
                by_hand = measure(functools.partial(run, X, y, p), budget=budget)
            over_plain = speed_up(ours, by_hand.warm)
            bars[label] = min(bars[label], (by_hand.warm / ours, "plain JAX"))
        floor = JOBS[name].least_seconds(STANDARD, limits)
        ratios = speed_up(ours, seconds), speed_up(wrapper, seconds), over_plain
        costs = f"{floor / ours:.0%}", f"{rounds[0][name]['compile']:.1f}"
        lines.append([label, ms(ours), peer, *ratios, *costs, small(result["differs"])])
    if chart:
        draw(bars)
    header = [
        "job",
        "mvjax, ms",
        "fastest library",
        "speed-up",
        "through the wrapper",
        "over plain JAX",
    ]
    return (
        f"{environment()}. Rows: {STANDARD}, float32. Ceilings: {limits['product'] / 1e9:.0f} "
        f"GFLOP/s, and {limits['read'] / 1e9:.0f} GB/s reading.\n\n"
        + table([*header, "share of ceiling", "compile, s", "results differ by"], lines)
    )


def grid() -> str:
    """Speed-ups over scikit-learn, or SciPy, away from the standard case."""
    columns = []
    for case in GRID:
        with jax.enable_x64(case.dtype == "float64"):
            results = (race(name, case, wrapper=False, budget=0.3) for name in TIMED)
            columns.append([speed_up(r["mvjax"], next(iter(r["peers"].values()))) for r in results])
    labels = [name.replace("_", " ") for name in TIMED]
    return table(["job", *map(str, GRID)], zip(labels, *columns, strict=True))


def draw(bars: dict[str, tuple[float, str]]) -> None:
    """The chart of speed-ups over each job's fastest peer."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axis, ratios = figure.subplots(), np.array([ratio for ratio, _ in bars.values()])
    drawn = axis.barh(
        list(bars), ratios - 1, left=1, color=np.where(ratios < 1, "#c8553d", "#2a6f97")
    )
    axis.bar_label(drawn, [f"{ratio:.1f}× {peer}" for ratio, peer in bars.values()], padding=4)
    axis.axvline(1, color="black", linewidth=0.8)
    axis.set(
        xscale="log",
        xlim=(min(0.9, ratios.min() / 3), ratios.max() * 4),
        xlabel="speed-up over the fastest peer",
    )
    axis.set_xticks([1, 3, 10, 30], ["1×", "3×", "10×", "30×"])
    axis.set_title(
        f"{STANDARD}, float32, on {jax.devices()[0].device_kind.replace('cpu', 'a CPU')}"
    )
    axis.invert_yaxis()
    axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "performance.png", dpi=120)


def main() -> None:
    sections = {
        "standard": lambda: standard(chart=arguments.publish, quick=arguments.quick),
        "kernels": kernels.kernels,
        "wrappers": kernels.wrappers,
        "training": training.training,
        "grid": grid,
        "shapes": shapes.shapes,
        "small": methods.small_problems,
        "latency": methods.latency,
        "methods": methods.methods,
        "targets": targets.many_targets,
        "groups": batches.groups,
        "windows": batches.windows,
        "rankings": batches.rankings,
        "mixtures": methods.mixtures,
        "growth": scale.growth,
        "gradients": scale.gradients,
        "stream": scale.streaming,
        "service": scale.service,
        "largest": scale.largest,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)}; all by default")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--publish", action="store_true")
    mode.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"there is no section {min(unknown)!r}; choose from {', '.join(sections)}")
    for name in arguments.sections or (["standard"] if arguments.quick else sections):
        print(f"\n## {name}\n\nMeasuring, which can take a few minutes.\n", flush=True)
        print(text := sections[name](), flush=True)
        if arguments.publish:
            publish(name, text)


if __name__ == "__main__":
    main()
