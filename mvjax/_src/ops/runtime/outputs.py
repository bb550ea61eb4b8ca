"""What a scoring pass can return. It reduces each block of scores, so only that is ever stored."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from mvjax._src.core.transforms import varying_like
from mvjax._src.linalg import tiny
from mvjax._src.ops.runtime.config import SMALL, XlaConfig

Scores = Float[Array, "n k"]

_SELECTED_FROM, _MOST_SELECTED = 1024, 16  # XLA's GPU kernel for top_k; beyond it, XLA sorts


@dataclasses.dataclass(frozen=True)
class Top:
    """The output that keeps each row's ``k`` most probable classes, as a :class:`Ranking`."""

    k: int


Output = (
    Literal["scores", "distances", "labels", "log_proba", "proba", "nearest", "log_total"] | Top
)
"""The scores; −2 times them; the best class; their log-softmax or softmax; a :class:`Nearest`;
their ``logsumexp``; or the best few classes.

A row with no finite best score gives NaN throughout, or the label −1.
"""


def is_decision(output: Output) -> bool:
    """Whether a term that all classes share leaves ``output`` as it is."""
    return isinstance(output, Top) or output in ("labels", "log_proba", "proba")


class Ranking(NamedTuple):
    """Each point's most probable classes, the best first, and their log posteriors.

    Places beyond the classes that are possible, such as those that have rows, hold −1 and −∞.
    """

    labels: Int[Array, "*n k"]
    log_proba: Float[Array, "*n k"]


class Nearest(NamedTuple):
    """Each point's nearest class, and its squared Mahalanobis distance to that class."""

    label: Int[Array, "*n"]
    distance_sq: Float[Array, "*n"]


# Any: an array for every output but "nearest" and Top.
def from_scores(scores: Scores, output: Output, config: XlaConfig = SMALL) -> Any:
    """The ``output`` of a block of scores."""
    match output:
        case "scores":
            return _nan_unless_finite_best(scores)
        case "distances":
            return 0 - 2 * _nan_unless_finite_best(scores)
        case "labels" | "nearest":
            return from_best(*argmax_and_max(scores, config), output)
        case "log_proba":
            return jax.nn.log_softmax(scores, axis=1)
        case "proba":
            return jax.nn.softmax(scores, axis=1)
        case "log_total":
            return jax.nn.logsumexp(_nan_unless_finite_best(scores), axis=1)
        case Top(k):
            best, labels = _best_few(scores, k, config)
            # Differences from the best score keep digits that large scores would lose.
            total = jnp.exp(scores - best[:, :1]).sum(1, keepdims=True)
            log_proba = best - best[:, :1] - jnp.log(total)
            return Ranking(jnp.where(log_proba > -jnp.inf, labels, -1), log_proba)


# Any: as above.
def linearised(result: Any, scores: Scores, output: Output) -> Any:
    """A function of the ``scores`` with the derivative that their ``output`` has at ``result``."""
    if output == "nearest":
        own = jax.nn.one_hot(result.label, scores.shape[1], dtype=bool)
        return Nearest(result.label, -2 * jnp.where(own, scores, 0).sum(1))
    if output in ("scores", "distances"):
        return jnp.where(jnp.isnan(result), 0, scores if output == "scores" else -2 * scores)
    proba = result if output == "proba" else jnp.exp(result)
    log_proba = scores - (proba * scores).sum(1, keepdims=True)
    return log_proba if output == "log_proba" else proba * log_proba


def from_best(best: Int[Array, " n"], top: Float[Array, " n"], output: Output) -> Any:
    """The output ``"labels"`` or ``"nearest"``, from each row's best class and its score."""
    finite = jnp.isfinite(top)
    label = jnp.where(finite, best, -1)
    return label if output == "labels" else Nearest(label, jnp.where(finite, 0 - 2 * top, jnp.nan))


def argmax_and_max(
    scores: Scores, config: XlaConfig
) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
    """The first best class of each row, and its score, which is NaN if any is."""
    k = scores.shape[1]
    if k <= tiny.MAX_FEATURES:
        return tiny.argmax_and_max(scores)
    if config.argmax == "native" or k <= 16:
        return _in_one_reduction(scores)
    scores = lax.optimization_barrier(scores)  # both reductions must read the same stored bits
    top, column = scores.max(1), jnp.arange(k, dtype=jnp.int32)[None]
    others = jnp.where(jnp.isnan(scores), jnp.int32(-1), k)
    best = jnp.where(scores == top[:, None], column, others).min(1)
    return best, jnp.where(best < 0, jnp.nan, top)


@jax.custom_jvp
def _in_one_reduction(scores: Scores) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        (i, x), (j, y) = a, b
        wins = (x > y) | (x != x) | ((x == y) & (i < j))
        return lax.select(wins, i, j), lax.select(wins, x, y)

    columns = lax.broadcasted_iota(jnp.int32, scores.shape, 1)
    start = np.int32(scores.shape[1] - 1), np.array(-np.inf, scores.dtype)
    return lax.reduce(varying_like((columns, scores), scores), start, better, (1,))


@_in_one_reduction.defjvp
def _(primals: tuple[Scores], tangents: tuple[Scores]) -> tuple[tuple[Array, Array], PyTree]:
    best, top = _in_one_reduction(*primals)
    change = jnp.take_along_axis(tangents[0], best[:, None], 1, mode="promise_in_bounds")[:, 0]
    return (best, top), (np.zeros(best.shape, jax.dtypes.float0), change)


def _best_few(scores: Scores, k: int, config: XlaConfig) -> tuple[Scores, Int[Array, "n k"]]:
    """``lax.top_k``, except that a place whose score is −∞ may have any label."""
    n_classes = scores.shape[1]
    if config.top_k == "native" or k > _MOST_SELECTED:
        # If its result is sliced directly, a CPU's top_k becomes a sort, ten times as slow.
        return config.barrier(lax.top_k(config.barrier(scores), k))
    if k > 2 and n_classes >= _SELECTED_FROM * 3 // 4:
        padding = (0, 0), (0, max(_SELECTED_FROM - n_classes, 0))
        return lax.top_k(jnp.pad(scores, padding, constant_values=-jnp.inf), k)
    places = []
    for _ in range(k):
        places.append(argmax_and_max(scores, config))
        scores = jnp.where(jax.nn.one_hot(places[-1][0], n_classes, dtype=bool), -jnp.inf, scores)
    labels, best = (jnp.stack(each, 1) for each in zip(*places, strict=True))
    return best, labels


def _nan_unless_finite_best(scores: Scores) -> Scores:
    best = scores if scores.shape[1] == 1 else scores.max(1, keepdims=True)
    return jnp.where(jnp.isfinite(best), scores, jnp.nan)
