"""Every form of every pass, in float32, against the pass's reference in float64.

To cover a new pass, or a new branch of one, add a line to ``CASES``. To cover a new covariance
structure, add a function beside ``full`` and use it there. A new kernel needs nothing: it runs on
every case that it supports, in each of its configs.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from support import close

import mvjax._src.ops
from mvjax._src.core.options import Choice, pinned, target_chip
from mvjax._src.linalg.arithmetic import Compensated, matmul
from mvjax._src.linalg.structures import Diagonal, Full
from mvjax._src.ops.affine import Affine, affine
from mvjax._src.ops.class_moments import MomentsOf, class_moments
from mvjax._src.ops.class_sums import Preconditioner, SumsAbout, class_sums
from mvjax._src.ops.count_categories import TableLayout, count_categories
from mvjax._src.ops.departures import Redundancy, Subspace, departures
from mvjax._src.ops.distances import Classes, distances
from mvjax._src.ops.expected_sums import expected_sums
from mvjax._src.ops.feature_effects import Normals, feature_effects
from mvjax._src.ops.fill_gaps import Normal, fill_gaps
from mvjax._src.ops.fourth_powers import ScaledMeans, fourth_powers
from mvjax._src.ops.group_moments import group_moments
from mvjax._src.ops.held_out_scores import CandidatesOnAxes, held_out_scores
from mvjax._src.ops.left_out_posteriors import FittedClasses, left_out_posteriors
from mvjax._src.ops.linear_decisions import LinearClasses, linear_decisions
from mvjax._src.ops.look_up import Lookup, look_up
from mvjax._src.ops.marginals import Marginals, marginals
from mvjax._src.ops.mixture_sums import Components, mixture_sums
from mvjax._src.ops.observed_sums import observed_sums
from mvjax._src.ops.ridge_errors import RidgeFits, ridge_errors
from mvjax._src.ops.runtime import config as xla_configs
from mvjax._src.ops.runtime import hopper
from mvjax._src.ops.runtime.batch import Batch
from mvjax._src.ops.runtime.blocks import sum_blocks
from mvjax._src.ops.runtime.dispatch import Pass
from mvjax._src.ops.runtime.outputs import Top
from mvjax._src.ops.window_moments import Series, WindowMoments, Windows, window_moments

ROWS = 301  # odd, so that blocks of any size leave a remainder
TOLERANCE = 1e-5  # of the largest entry of each array
XLA_CONFIGS = {
    name: config
    for name, config in vars(xla_configs).items()
    if isinstance(config, xla_configs.XlaConfig)
}

# Forms may read different fields that must agree, such as a covariance and its whitener. A case
# gives these as ``Partial(function, free parameters)``, and gradients are taken in the parameters.


def full(rng, k, d):
    """``k`` full covariances."""

    def from_whiteners(entries):
        whiteners = jnp.tril(entries)
        return Full.from_whiteners(jnp.linalg.inv(matmul(whiteners.mT, whiteners)), whiteners)

    return Partial(from_whiteners, near_identity(rng, k, d))


def diagonal(rng, k, d):
    """``k`` diagonal covariances."""
    return Partial(lambda s: Diagonal(values=s**-2, scales=s), rng.uniform(0.5, 1.5, (k, d)))


def resolve(arguments):
    """``arguments``, with each ``Partial`` replaced by its result."""

    def is_partial(node):
        return isinstance(node, Partial)

    return jax.tree.map(lambda a: a() if is_partial(a) else a, arguments, is_leaf=is_partial)


def near_identity(rng, k, d):
    return np.eye(d) + rng.normal(size=(k, d, d)) / (4 * np.sqrt(d))


def rows_with_gaps(rng, n, d):
    """Rows with every number of missing entries, from none to all."""
    missing = rng.random((n, d)) < rng.random((n, 1)) ** 2
    missing[0], missing[1] = False, True
    return np.where(missing, np.nan, rng.normal(size=(n, d)))


def batch_of(rng, X, k=1, targets=0, weighted=True):
    """Labels, targets and weights for ``X``. A fifth of the rows weigh nothing; some are NaN."""
    n = len(X)
    labels = rng.integers(k, size=n, dtype=np.int32) if k > 1 else None
    y = rng.normal(size=(n, targets)) if targets else None
    if not weighted:
        return Batch(X, labels, None, y)
    weights = rng.uniform(0.2, 2, n)
    weights[3::5] = 0
    for array in (X, y) if targets else (X,):
        array[3::10] = np.nan
    return Batch(X, labels, weights, y)


def softened(rng, arguments, k, **options):
    """A case's arguments with soft labels. Some are zero, and some rows are in no class."""
    operands, batch = arguments(rng, k=k, **options)
    shape = len(batch.X), k
    memberships = rng.random(shape) * (rng.random(shape) < 0.7)
    memberships[4::10] = 0
    batch.X[4::20] = np.nan
    if batch.weights is not None:
        memberships[8::20] = np.nan  # in rows that weigh nothing
    return operands, batch._replace(labels=memberships)


def classes_of(rng, structure, k, d, output, shared=False, far=0.0):
    """Classes near the origin, but for the last, which is ``far`` away in every feature."""
    means = rng.normal(size=(k, d)) / 2
    means[-1] += far
    covariances = structure(rng, 1 if shared else k, d)
    return Classes(means=means, covariances=covariances, offsets=rng.normal(size=k), output=output)


# Each function below gives the operands and the rows of one pass.


def scoring(rng, structure, k=3, d=10, output="scores", n=ROWS, bad_rows=False, **options):
    X = rng.normal(size=(n, d))
    if bad_rows:
        X[[0, n // 2, n - 1], 0] = np.nan, np.inf, np.nan
    return classes_of(rng, structure, k, d, output, **options), X


def deciding(rng, structure, output, k=3, d=10, far=0.0):
    def with_slopes(classes):
        classes = resolve(classes)
        centre = classes.means.mean(0)
        slopes = classes.covariances.first().solve(classes.means - centre[None])
        return LinearClasses(classes=classes, centre=centre, slopes=slopes)

    classes, X = scoring(rng, structure, k, d, output, shared=True, far=far)
    return Partial(with_slopes, classes), X


def mapping(rng, d, r, output="values", skip_missing=False, origin=0.0):
    X = rows_with_gaps(rng, ROWS, d) if skip_missing else rng.normal(size=(ROWS, d))
    operands = Affine(
        centre=origin + rng.normal(size=d),
        matrix=rng.normal(size=(d, r)),
        offsets=None if skip_missing else rng.normal(size=r),
        output=output,
        skip_missing=skip_missing,
    )
    return operands, origin + X


def summing(rng, k, d, n=ROWS, targets=0, frames=0, weighted=True, **options):
    preconditioner = None
    if frames:
        preconditioner = Preconditioner(
            bases=near_identity(rng, frames, d),
            coef=rng.normal(size=(d, targets)) if targets else None,
        )
    about = SumsAbout(
        centres=rng.normal(size=(k, d + targets)), preconditioner=preconditioner, **options
    )
    return about, batch_of(rng, rng.normal(size=(n, d)), k, targets, weighted)


def mixing(rng, structure, k=3, d=4, **form):
    def components(classes, centres):
        return Components(classes, SumsAbout(centres=centres, **form))

    classes = classes_of(rng, structure, k, d, "scores", shared=form.get("pooled", False))
    operands = Partial(lambda *args: components(*resolve(args)), classes, rng.normal(size=(k, d)))
    return operands, batch_of(rng, rng.normal(size=(ROWS, d)))


def powers(rng, k, d=4, n=ROWS):
    classes = ScaledMeans(means=rng.normal(size=(k, d)), scales=rng.uniform(0.5, 2, (k, d)))
    return classes, batch_of(rng, rng.normal(size=(n, d)), k)


def discrete_rows(rng, binary, k=3, d=11):
    """A layout, and rows for it with some missing values and some that have no column."""
    sizes = (2,) * d if binary else tuple(2 + j % 3 for j in range(d))
    X = rng.integers(sizes, size=(ROWS, d)).astype(float)
    X[::4, 1], X[::7, 2], X[::11, -1] = 0.25, np.nan, 9
    return TableLayout(n_classes=k, n_categories=sizes, binary=binary), X


def counting(rng, binary, k=3):
    layout, X = discrete_rows(rng, binary, k)
    return layout, batch_of(rng, X, layout.n_classes)


def looking_up(rng, binary, unknown="marginalize", impossible=False):
    layout, X = discrete_rows(rng, binary)
    table = np.log(rng.uniform(0.1, 1, (layout.n_classes, layout.width)))
    if impossible:
        table[0, 1] = -np.inf
    lookup = Lookup(
        layout=layout.replace(missing="marginalize"),
        table=table,
        offsets=rng.normal(size=layout.n_classes),
        output="scores",
        unknown=unknown,
    )
    return lookup, X


def marginalising(rng, structure, shared=False, k=3, d=4):
    classes = classes_of(rng, structure, k, d, "scores", shared)
    return Marginals(classes=classes, normalised=True), rows_with_gaps(rng, ROWS, d)


def observing(rng, d=4):
    return rng.normal(size=d), batch_of(rng, rows_with_gaps(rng, ROWS, d))


def imputing(rng, weighted, d=4):
    precision = Partial(lambda a: matmul(a.T, a), near_identity(rng, 1, d)[0])
    X = rows_with_gaps(rng, ROWS, d)
    return Normal(mean=rng.normal(size=d), precision=precision), batch_of(rng, X) if weighted else X


def holding_out(rng, candidates=2, k=3, d=4):
    operands = CandidatesOnAxes(
        means=rng.normal(size=(k, d)),
        axes=near_identity(rng, k, d),
        precisions=rng.uniform(0.5, 2, (candidates, k, d)),
        offsets=rng.normal(size=(candidates, k)),
    )
    return operands, batch_of(rng, rng.normal(size=(ROWS, d)), k)


def leaving_out(rng, shared, k=3, d=10):
    weight = rng.uniform(200, 300, k)
    fit = FittedClasses(
        classes=classes_of(rng, full, k, d, "log_proba", shared),
        weight=weight,
        freedom=weight - 1,
        ddof=np.array(1.0),
        uncertainty=np.full(1 if shared else k, 1e-6),
    )
    return fit, batch_of(rng, rng.normal(size=(ROWS, d)), k)


def ridge_fits(rng, r=3, d=4, t=2, left_out=True):
    fits = RidgeFits(
        basis=near_identity(rng, 1, d)[0],
        gains=rng.uniform(0.5, 1, (r, d)),
        coef=rng.normal(size=(d, t)),
        centre=rng.normal(size=d),
        level=rng.normal(size=t),
        weight=np.array(200.0) if left_out else None,
    )
    return fits, batch_of(rng, rng.normal(size=(ROWS, d)), targets=t)


def grouping(rng, k, d, targets=0, weighted=True, **form):
    rows = batch_of(rng, 3 + rng.normal(size=(ROWS, d)), k, targets, weighted)
    return MomentsOf(n_classes=k, **form), rows


def sliding(rng, listed, diagonal=False, d=3):
    scatters = rng.random((5, d) if diagonal else (5, d, d))
    # A rounding error has no derivative: that slot carries the first sum of an empty part.
    mean = Partial(
        lambda a: Compensated(a[0], jax.lax.stop_gradient(a[1])), rng.normal(size=(2, 5, d))
    )
    cores = WindowMoments(9 * rng.random(5), mean, scatters)
    members, weights = rng.integers(40, size=(ROWS, listed)), rng.random((ROWS, listed))
    windows = Windows(members, weights, rng.integers(5, size=ROWS), rng.random(ROWS))
    return Series(X=rng.normal(size=(40, d)), cores=cores, diagonal=diagonal), windows


class Case(NamedTuple):
    """A pass, and a function from a random generator to its operands and rows.

    Attributes:
        gradients: Whether to compare gradients too, which takes thrice as long to compile.
        block_entries: Replaces that of each config, so that the rows make several blocks.
        marks: The names of the markers on the XLA form's tests.
    """

    the_pass: Pass
    name: str
    arguments: Callable
    gradients: bool
    block_entries: int
    marks: tuple

    def __str__(self):
        return f"{self.the_pass.name}-{self.name}"


def case(the_pass, name, arguments, *, gradients=False, block_entries=2**7, marks=(), **options):
    arguments = functools.partial(arguments, **options)
    return Case(the_pass, name, arguments, gradients, block_entries, marks)


def straying(rng):
    def subspace(origin, scales, rows, base, tilt):
        null, whitener = rows.at[2:].set(0), rows.at[:2].set(0)
        redundancy = Redundancy(null=null, whitener=whitener, base=base, tilt=tilt)
        return Subspace(origin=origin, scales=scales, redundancy=redundancy)

    parameters = rng.random(4), rng.random(4), near_identity(rng, 1, 4)[0], *rng.random(2) + 1
    return Partial(subspace, *parameters), rng.standard_normal((ROWS, 4))


def explaining(rng, structure, n_labels, shared=False):
    def normals(means, covariances):
        scales = covariances.map_classes(lambda one, _: one.conditional_scales(), None, 3)
        return Normals(
            means=means, covariances=covariances, scales=scales, present=np.ones(3, bool)
        )

    operands = Partial(
        lambda *parameters: normals(*resolve(parameters)),
        rng.normal(size=(3, 5)),
        structure(rng, 1 if shared else 3, 5),
    )
    return operands, (
        rng.normal(size=(ROWS, 5)),
        *rng.integers(3, size=(n_labels, ROWS), dtype="i"),
    )


def soft_case(the_pass, name, arguments, **options):
    soft = functools.partial(softened, arguments=arguments, k=3)
    return case(the_pass, f"soft_{name}", soft, **options)


LONG_BLOCKS = {"n": 1301, "block_entries": 2**10}  # for branches that need over 256 rows a block
EXPANDED = {"structure": diagonal, "k": 48, "d": 40}  # too large to subtract each mean
QUICK, ROUNDING = ("quick",), ("rounding",)

CASES = [
    case(distances, "full", scoring, structure=full, gradients=True, marks=QUICK),
    case(distances, "tiny", scoring, structure=full, d=2, output="labels", bad_rows=True),
    case(distances, "strips", scoring, structure=full, k=1, d=260, n=21, output="distances"),
    case(distances, "full_far", scoring, structure=full, far=1e4, output="proba", marks=ROUNDING),
    case(distances, "class_strips", scoring, structure=full, k=2, d=260, n=21),
    case(distances, "total", scoring, structure=full, k=9, d=4, output="log_total", gradients=True),
    case(distances, "top", scoring, structure=full, output=Top(2), bad_rows=True),
    case(distances, "top of some", scoring, structure=diagonal, k=20, output=Top(3), bad_rows=True),
    case(distances, "top of many", scoring, structure=diagonal, k=800, d=3, n=41, output=Top(3)),
    case(distances, "shared", scoring, structure=full, shared=True, output="proba"),
    case(
        distances,
        "diagonal",
        scoring,
        structure=diagonal,
        k=20,
        output="labels",
        bad_rows=True,
        marks=ROUNDING,
    ),
    case(distances, "expanded", scoring, **EXPANDED),
    case(distances, "far", scoring, **EXPANDED, far=1e4, output="labels", marks=ROUNDING),
    case(linear_decisions, "near", deciding, structure=full, output="log_proba", gradients=True),
    case(
        linear_decisions,
        "far",
        deciding,
        structure=diagonal,
        output="proba",
        far=1e4,
        marks=ROUNDING,
    ),
    case(affine, "far_origin", mapping, d=10, r=3, origin=1e4, gradients=True, marks=ROUNDING),
    case(affine, "many_classes", mapping, d=10, r=70, output="log_proba"),
    case(affine, "tiny", mapping, d=3, r=2, output="squared_norms", skip_missing=True),
    case(class_sums, "masked", summing, k=3, d=4, gradients=True, marks=QUICK),
    case(class_sums, "sorted", summing, k=3, d=12, **LONG_BLOCKS),
    case(class_sums, "diagonal", summing, k=20, d=2, diagonal=True, **LONG_BLOCKS),
    case(class_sums, "pooled", summing, k=3, d=4, pooled=True, weighted=False),
    case(class_sums, "targets", summing, k=1, d=2, targets=1, frames=1, n=2349, block_entries=400),
    case(class_sums, "frames", summing, k=3, d=4, frames=3),
    case(class_sums, "lean", summing, k=1, d=3, targets=70, n_targets=70, n=2349, gradients=True),
    case(class_sums, "lean_frame", summing, k=1, d=3, targets=70, n_targets=70, frames=1),
    soft_case(class_sums, "full", summing, d=4, gradients=True),
    soft_case(class_sums, "pooled", summing, d=4, pooled=True, gradients=True),
    soft_case(class_sums, "diagonal", summing, d=4, diagonal=True, weighted=False),
    soft_case(class_sums, "panels", summing, d=2, diagonal=True, pooled=True, block_entries=2**12),
    soft_case(class_sums, "frames", summing, d=4, frames=3, pooled=True),
    case(class_moments, "targets", grouping, k=1, d=9, targets=2, gradients=True),
    soft_case(class_moments, "pooled", grouping, d=4, pooled=True),
    case(group_moments, "large", grouping, k=2, d=3, gradients=True),
    case(group_moments, "small", grouping, k=70, d=3, weighted=False),
    case(window_moments, "full", sliding, listed=12, gradients=True),
    case(window_moments, "diagonal", sliding, listed=3, diagonal=True),
    case(mixture_sums, "full", mixing, structure=full),
    case(mixture_sums, "diagonal", mixing, structure=diagonal, diagonal=True, gradients=True),
    case(fourth_powers, "classes", powers, k=3, gradients=True),
    soft_case(fourth_powers, "classes", powers, gradients=True),
    soft_case(count_categories, "categorical", counting, binary=False, gradients=True),
    soft_case(count_categories, "binary", counting, binary=True),
    case(count_categories, "categorical", counting, binary=False, gradients=True),
    case(count_categories, "binary", counting, binary=True),
    case(look_up, "categorical", looking_up, binary=False, gradients=True, marks=QUICK),
    case(look_up, "binary", looking_up, binary=True, unknown="error", impossible=True),
    case(marginals, "full", marginalising, structure=full, d=3),
    case(marginals, "shared", marginalising, structure=full, shared=True, d=2, gradients=True),
    case(marginals, "diagonal", marginalising, structure=diagonal),
    case(departures, "redundant", straying, gradients=True),
    case(observed_sums, "gaps", observing, gradients=True),
    case(expected_sums, "gaps", imputing, weighted=True, d=2, gradients=True),
    case(fill_gaps, "many_gaps", imputing, weighted=False, d=5),
    case(fill_gaps, "few_gaps", imputing, weighted=False, d=2, gradients=True),
    case(held_out_scores, "candidates", holding_out, gradients=True),
    soft_case(held_out_scores, "candidates", holding_out),
    case(left_out_posteriors, "own", leaving_out, shared=False),
    case(left_out_posteriors, "shared", leaving_out, shared=True, gradients=True),
    case(feature_effects, "full", explaining, structure=full, n_labels=2, gradients=True),
    case(feature_effects, "shared", explaining, structure=full, n_labels=2, shared=True),
    case(feature_effects, "diagonal", explaining, structure=diagonal, n_labels=1),
    case(ridge_errors, "left_out", ridge_fits, gradients=True),
    case(ridge_errors, "held_out", ridge_fits, t=70, left_out=False),
]


def is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


def arguments_of(case, dtype):
    """The case's operands and rows. They hold the same numbers in float32 and in float64."""
    arguments = case.arguments(np.random.default_rng(0))
    return jax.tree.map(lambda a: a.astype("f").astype(dtype) if is_float(a) else a, arguments)


def evaluate(function, case, dtype):
    """The result of ``function``, and the gradients of a random projection of it, if wanted."""

    def rounded(arguments):  # forms may split a number into a value and an error differently
        return jax.tree.map(
            lambda a: a.value + a.error if isinstance(a, Compensated) else a,
            function(*resolve(arguments)),
            is_leaf=lambda a: isinstance(a, Compensated),
        )

    def with_gradients(arguments):
        result, pull_back = jax.vjp(rounded, arguments)
        rng = np.random.default_rng(1)
        probe = jax.tree.map(
            lambda a: jnp.where(jnp.isfinite(a), rng.uniform(0.5, 1.5, a.shape).astype(dtype), 0),
            result,
        )
        return {"result": result, "gradient": pull_back(probe)[0]}

    def plain(arguments):
        return {"result": rounded(arguments)}

    tree = jax.jit(with_gradients if case.gradients else plain)(arguments_of(case, dtype))
    return {
        jax.tree_util.keystr(path): np.asarray(array)
        for path, array in jax.tree.leaves_with_path(tree)
        if array.dtype != jax.dtypes.float0
    }


@functools.cache
def reference_of(case):
    return evaluate(case.the_pass.reference, case, np.float64)


def check(case, form, config):
    """Assert that the pass agrees with its reference when it is pinned to a form and config."""
    expected = reference_of(case)
    with pinned(Choice(case.the_pass.name, form, config)):
        actual = evaluate(case.the_pass, case, np.float32)
    assert actual.keys() == expected.keys()
    for name, array in actual.items():
        finite = np.isfinite(expected[name])
        assert finite.all() if "gradient" in name else finite.mean() > 0.5, name
        assert array.dtype == (np.float32 if is_float(expected[name]) else np.int32), name
        try:
            close(array, expected[name], TOLERANCE)
        except AssertionError as error:
            error.add_note(f"in {name}")
            raise


@pytest.mark.parametrize("config", XLA_CONFIGS)
@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=[getattr(pytest.mark, m) for m in c.marks]) for c in CASES],
    ids=str,
)
def test_xla(case, config):
    shrunk = XLA_CONFIGS[config]._replace(block_entries=case.block_entries, gap_run_rows=16)
    check(case, "xla", shrunk)


def supports(kernel, case):
    """Whether the kernel serves the case. It is asked while tracing, as the dispatcher asks it."""
    answers = []
    jax.eval_shape(
        lambda arguments: answers.append(kernel.supports(*resolve(arguments))),
        arguments_of(case, np.float32),
    )
    return answers[0]


KERNEL_RUNS = [
    pytest.param(case, kernel, config, id=f"{case}-{kernel.name}-{number}")
    for case in CASES
    for kernel in case.the_pass.kernels
    if supports(kernel, case)
    for number, config in enumerate(kernel.configs)
]


@pytest.mark.parametrize(("case", "kernel", "config"), KERNEL_RUNS)
def test_kernel_in_the_interpreter(case, kernel, config):
    if not hasattr(config, "interpret"):  # plain JAX, which runs anywhere
        check(case, kernel.name, config)
        return
    if jax.__version_info__ < hopper.MIN_JAX:
        pytest.skip(f"needs JAX {hopper.MIN_JAX} or later")
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    with jax.default_device(jax.devices("cpu")[0]):
        check(case, kernel.name, config._replace(interpret=InterpretGPUParams()))


@pytest.mark.parametrize(("case", "kernel", "config"), KERNEL_RUNS)
def test_kernel_on_its_chip(case, kernel, config):
    if not kernel.runs_on(target_chip()):
        pytest.skip(f"needs {kernel.needs}")
    check(case, kernel.name, config)


@pytest.mark.quick
def test_the_cases_cover_every_pass_and_kernel():
    modules = pkgutil.walk_packages(mvjax._src.ops.__path__, "mvjax._src.ops.")
    passes = {
        value
        for module in modules
        if "hopper" not in module.name
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, Pass)
    }
    names = sorted(each.name for each in passes)
    assert names == sorted({case.the_pass.name for case in CASES if case.gradients})
    kernels = {kernel for each in passes for kernel in each.kernels if kernel.configs}  # if built
    assert kernels == {run.values[1] for run in KERNEL_RUNS}


def test_a_pinned_choice_is_the_one_that_runs():
    def block_entries(operands, X, config):
        return jnp.full(len(X), config.block_entries)

    probe = Pass("probe", reference=None, xla=block_entries)
    run, X = jax.jit(lambda X: probe(None, X)), np.zeros((1, 1))
    for entries in (3, 5):
        with pinned(Choice("probe", "xla", xla_configs.GPU._replace(block_entries=entries))):
            assert run(X) == entries


@pytest.mark.rounding
def test_sums_are_compensated_between_blocks():
    values = np.full(40_003, 0.1, np.float32)
    exact, eps = values.sum(dtype=np.float64), np.finfo(np.float32).eps
    uncompensated = np.cumsum(values[:-3].reshape(-1, 4).sum(1))[-1] + values[-3:].sum()
    assert abs(uncompensated / exact - 1) > 100 * eps
    total = jax.jit(lambda x: sum_blocks(lambda _, block: block.sum(), None, x, 4))(values)
    assert abs(float(total) / exact - 1) < 2 * eps
