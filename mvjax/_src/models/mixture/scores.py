"""What one does with a fitted mixture."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mvjax import discriminant, gaussian
from mvjax._src.core import checks, faults, validators
from mvjax._src.core.checks import Points, Policy, Rows, Weights
from mvjax._src.core.compiled import compiled, staged
from mvjax._src.models.discriminant.scores import joint_densities
from mvjax._src.models.mixture.model import Mixture
from mvjax._src.ops.runtime.batch import Batch


@staged("missing")
def logpdf(model: Mixture, X: Points, *, missing: Policy = "error") -> Float[Array, "*n"]:
    """The log-density log Σₖ wₖ N(x; mₖ, Sₖ), with nothing of size n × k stored.

    Args:
        model: The mixture.
        X: Points of d features, with any leading axes.
        missing: With ``"marginalize"``, a row with NaNs is scored exactly, on its other features.

    Returns:
        A value for each point; NaN for one that cannot be scored. It is −∞ for a point that strays
        in a direction where the components have no variance.

    >>> mv.mixture.logpdf(mv.mixture.fit(jax.random.key(0), X, 3), X).shape
    (150,)
    """
    return joint_densities(model.components, X, "log_total", missing)


@compiled("missing")
def predict(model: Mixture, X: Points, *, missing: Policy = "error") -> Int[Array, "*n"]:
    """The most probable component of each point.

    Args:
        model, X, missing: As in :func:`logpdf`.

    Returns:
        An int32 label for each point; −1 for one that cannot be scored.

    >>> len(jnp.unique(mv.mixture.predict(mv.mixture.fit(jax.random.key(0), X, 3), X)))
    3
    """
    return discriminant.predict(model.components, X, missing=missing)


@compiled("missing")
def predict_log_proba(
    model: Mixture, X: Points, *, missing: Policy = "error"
) -> Float[Array, "*n k"]:
    """The log posterior of each component, which stays finite where the posterior underflows.

    Args:
        model, X, missing: As in :func:`logpdf`.

    Returns:
        k log posteriors for each point; NaN for one that cannot be scored.

    >>> mv.mixture.predict_log_proba(mv.mixture.fit(jax.random.key(0), X, 3), X).shape
    (150, 3)
    """
    return discriminant.predict_log_proba(model.components, X, missing=missing)


@compiled("missing")
def predict_proba(model: Mixture, X: Points, *, missing: Policy = "error") -> Float[Array, "*n k"]:
    """The posterior probability of each component.

    Args:
        model, X, missing: As in :func:`logpdf`.

    Returns:
        k probabilities for each point; NaN for one that cannot be scored.

    >>> mv.mixture.predict_proba(mv.mixture.fit(jax.random.key(0), X, 3), X).shape
    (150, 3)
    """
    return discriminant.predict_proba(model.components, X, missing=missing)


@compiled("n")
def sample(
    key: PRNGKeyArray, model: Mixture, n: int
) -> tuple[Float[Array, "n d"], Int[Array, " n"]]:
    """Random draws from the mixture.

    Args:
        key: A JAX random key.
        model: The mixture.
        n: How many rows to draw.

    Returns:
        n × d rows, and the component that each came from.

    >>> model = mv.mixture.fit(jax.random.key(0), X, 3)
    >>> rows, labels = mv.mixture.sample(jax.random.key(1), model, 10)
    >>> rows.shape, labels.shape
    ((10, 4), (10,))
    """
    checks.not_a_stack(model)
    checks.whole_number("n", n, 0)
    (k, d), (for_labels, for_rows) = model.means.shape, jax.random.split(key)
    checks.size_limit("The sample", (n, d), model.means.dtype, "Draw a batch at a time")
    labels = jax.random.choice(for_labels, k, (n,), p=model.weights).astype(jnp.int32)

    def draw_own(rows: Array, label: Array) -> tuple[Array, None]:
        drawn = gaussian.sample(for_rows, discriminant.component(model.components, label), n)
        return jnp.where((labels == label)[:, None], drawn, rows), None

    rows = jnp.zeros((n, d), model.means.dtype)
    return lax.scan(draw_own, rows, jnp.arange(k, dtype=jnp.int32))[0], labels


@compiled()
def bic(model: Mixture, X: Rows, *, weights: Weights = None) -> Float[Array, ""]:
    """The Bayesian information criterion −2 log L + p log n, for p free parameters.

    Args:
        model: The mixture.
        X: n × d rows.
        weights: How many copies of each row there are; by default one.

    Returns:
        One number. Lower is better.

    >>> round(float(mv.mixture.bic(mv.mixture.fit(jax.random.key(0), X, 3), X)), -1)
    580.0
    """
    deviance, n = _deviance(model, X, weights)
    return deviance + model.n_parameters.astype(n.dtype) * jnp.log(n)


@compiled()
def aic(model: Mixture, X: Rows, *, weights: Weights = None) -> Float[Array, ""]:
    """Akaike's information criterion −2 log L + 2p, for p free parameters.

    Args:
        model, X, weights: As in :func:`bic`.

    Returns:
        One number. Lower is better.

    >>> round(float(mv.mixture.aic(mv.mixture.fit(jax.random.key(0), X, 3), X)), -1)
    450.0
    """
    deviance, _ = _deviance(model, X, weights)
    return deviance + 2 * model.n_parameters.astype(deviance.dtype)


def _deviance(model: Mixture, X: Rows, weights: Weights) -> tuple[Array, Array]:
    """−2 log L, and the rows' weight."""
    rows = Batch.checked(X, weights=weights).zero_unweighted_extremes()
    densities = logpdf(model, rows.X)
    w = rows.weights_or_ones(densities.dtype)
    densities = jnp.where((w == 0) & (densities == -jnp.inf), 0, densities)
    return faults.nan_if_faulty(
        faults.first(validators.of_weights(w)), -2 * (w * densities).sum()
    ), w.sum()
