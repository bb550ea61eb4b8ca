"""Time every job beside its peers, on whatever device is present.

    python -m benchmarks.speed [--publish] [section ...]

``--publish`` rewrites the tables and the chart of docs/performance.md.
"""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import methods, peers, plain, scale
from benchmarks.harness import (
    DOCS,
    TURNS,
    ceilings,
    difference,
    environment,
    measure,
    ms,
    product_rate,
    publish,
    small,
    table,
    times,
)
from benchmarks.jobs import JOBS, STANDARD, Case, data

TARGETS = {
    "quadratic_predict": 7,
    "quadratic_fit": 3,
    "linear_predict": 6,
    "linear_fit": 12,
    "fisher_fit": 12,
    "naive_bayes_predict": 35,
    "naive_bayes_fit": 6,
    "log_density": 8,
    "covariance": 1.5,
    "least_squares": 4,
}
INTELEX_TARGETS = {"covariance": 1.5, "least_squares": 0.8}
GRID = [
    Case(10_000, 64, 16),
    Case(10_001, 4, 2),
    Case(1_000_003, 4, 2),
    Case(100_003, 64, 16, uneven=True),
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


def standard(chart: bool) -> str:
    """The standard case, with each job's share of what the device can do."""
    (X, y, p), (n, d, k, *_) = data(STANDARD), STANDARD
    host = np.array(X)
    read = measure(host.sum).warm
    speeds, costs, wrappers, bars = [], [], [], {}
    rounds, rates, cached = [], [], []
    for _ in range(TURNS):
        rounds.append({name: race(name, STANDARD, wrapper=True, budget=1.5) for name in TARGETS})
        rates.append(ceilings(4096, precision="highest"))
        # A smaller product stays in cache and can run faster.
        cached += [product_rate(size, precision="highest") for size in (1024, 2048)]
    best, limits = jax.tree.map(min, *rounds), jax.tree.map(max, *rates)
    limits["product"] = max(limits["product"], *cached)
    for name, target in TARGETS.items():
        result, label = best[name], name.replace("_", " ")
        ours = result["mvjax"]
        for peer, seconds in result["peers"].items():
            goal = INTELEX_TARGETS[name] if peer == "intelex" else target
            speeds.append(
                [
                    label,
                    ms(ours),
                    peer,
                    ms(seconds),
                    times(seconds / ours, goal),
                    f"{goal}×",
                    small(result["differs"]),
                ]
            )
        bars[label] = min((seconds / ours, peer) for peer, seconds in result["peers"].items())

        by_hand = "none"
        if hasattr(plain, name):
            with jax.default_matmul_precision("highest"):
                run = jax.jit(functools.partial(getattr(plain, name), jnp))
                by_hand = ms(measure(functools.partial(run, X, y, p)).warm)
        floor = max(n * JOBS[name].flops_a_row(d, k) / limits["product"], X.nbytes / limits["read"])
        memory = scale.temporaries(JOBS[name].bind(STANDARD))
        costs.append(
            [
                label,
                ms(ours),
                by_hand,
                f"{floor / ours:.0%}",
                f"{rounds[0][name]['compile']:.1f}",
                f"{memory / 1e6:.0f}",
            ]
        )
        allowed = 2 * ours + read
        wrappers.append(
            [
                label,
                ms(result["wrapper"]),
                ms(allowed),
                times(result["wrapper"] / allowed, at_most=True),
            ]
        )
    if chart:
        draw(bars)
    return "\n\n".join(
        [
            f"{environment()}. Rows: {STANDARD}, float32.",
            table(
                ["job", "mvjax, ms", "peer", "peer, ms", "speed-up", "target", "results differ by"],
                speeds,
            ),
            f"Measured ceilings: {limits['product'] / 1e9:.0f} GFLOP/s in a square product, and "
            f"{limits['read'] / 1e9:.0f} GB/s reading.",
            table(
                [
                    "job",
                    "mvjax, ms",
                    "plain JAX, ms",
                    "share of ceiling",
                    "compile, s",
                    "peak temporaries, MB",
                ],
                costs,
            ),
            f"From NumPy rows, allowing twice the time above plus one read ({ms(read)} ms):",
            table(["job", "wrapper, ms", "allowance, ms", "share used"], wrappers),
        ]
    )


def grid() -> str:
    """Speed-ups over scikit-learn, or SciPy, away from the standard case."""
    columns = []
    for case in GRID:
        with jax.enable_x64(case.dtype == "float64"):
            results = (race(name, case, wrapper=False, budget=0.3) for name in TARGETS)
            columns.append([times(next(iter(r["peers"].values())) / r["mvjax"]) for r in results])
    labels = [name.replace("_", " ") for name in TARGETS]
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
        "standard": lambda: standard(arguments.publish),
        "grid": grid,
        "small": methods.small_problems,
        "latency": methods.latency,
        "methods": methods.methods,
        "growth": scale.growth,
        "gradients": scale.gradients,
        "stream": scale.streaming,
        "largest": scale.largest,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)}; all by default")
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.sections or sections:
        text = sections[name]()
        print(f"\n## {name}\n\n{text}", flush=True)
        if arguments.publish:
            publish("performance.md", name, text)


if __name__ == "__main__":
    main()
