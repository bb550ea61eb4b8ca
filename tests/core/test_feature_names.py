"""Records remember the columns of a frame, and refuse any others."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import IRIS, SPECIES, close

import mvjax as mv
from mvjax import estimators as E
from mvjax._src.core.compiled import compiled

NAMES = tuple("abcd")
FRAME = pd.DataFrame(IRIS, columns=NAMES)
REVERSED = FRAME[list("dcba")]
KEY = jax.random.key(0)
SWAPPED = "Column 0 is 'd' in .*, but 'a' in"

MODELS = {
    "gaussian": (mv.gaussian.fit, mv.gaussian.logpdf),
    "discriminant": (lambda X: mv.discriminant.fit(X, SPECIES, 3), mv.discriminant.predict),
    "fisher": (lambda X: mv.fisher.fit(X, SPECIES, 3), mv.fisher.transform),
    "regression": (lambda X: mv.regression.fit(X, 1.0 * SPECIES), mv.regression.predict),
    "imputer": (lambda X: mv.impute.fit(X, method="mean"), mv.impute.transform),
    "discrete": (lambda X: mv.discrete.fit_bernoulli(X / 8, SPECIES, 3), mv.discrete.predict),
    "mixture": (lambda X: mv.mixture.fit(KEY, X, 2, max_iter=2), mv.mixture.logpdf),
    "step": (lambda X: mv.mixture.init(KEY, X, 2), lambda *args: mv.mixture.step(*args)[1]),
    "moments": (
        lambda X: mv.gaussian.from_moments(mv.moments.total(mv.moments.by_class(X, SPECIES, 3))),
        mv.gaussian.mahalanobis_sq,
    ),
    "joint": (
        lambda X: mv.regression.from_moments(mv.regression.joint_moments(X, 1.0 * SPECIES)),
        mv.regression.predict,
    ),
    "groups": (
        lambda X: jax.vmap(mv.gaussian.from_moments)(mv.moments.by_group(X, SPECIES, 3)),
        lambda models, X: mv.per_group(mv.gaussian.logpdf, models, X, SPECIES),
    ),
    "stream": (
        lambda X: mv.discriminant.from_moments(
            mv.stream.reduce(functools.partial(mv.moments.by_class, n_classes=3), (X, SPECIES))
        ),
        functools.partial(mv.stream.apply, mv.discriminant.predict),
    ),
    "wrapper": (
        lambda X: E.LinearDiscriminantAnalysis().fit(X, SPECIES).model_,
        mv.discriminant.predict,
    ),
    "components": (
        lambda X: E.GaussianMixture(2, random_state=0).fit(X).model_.components,
        mv.discriminant.predict,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_scores_only_its_own_columns(name):
    fit, score = MODELS[name]
    model, unnamed = fit(FRAME), fit(IRIS)
    assert (model.feature_names, unnamed.feature_names) == (NAMES, None)
    for pair in (model, FRAME), (model, IRIS), (unnamed, FRAME):
        close(score(*pair), score(unnamed, IRIS))
    with pytest.raises(ValueError, match=SWAPPED):
        score(model, REVERSED)
    with pytest.raises(ValueError, match=r"Column 3 is missing in .*, but 'd'"):
        score(model, FRAME[list("abc")])


def test_records_that_meet_must_agree():
    ours, theirs, unnamed = map(mv.moments.compute, (FRAME, REVERSED, IRIS))
    assert ours.merge(unnamed).feature_names == unnamed.merge(ours).feature_names == NAMES
    for meet in mv.moments.merge, jax.jit(mv.moments.merge), mv.moments.subtract:
        meet(ours, unnamed)
        with pytest.raises(ValueError, match=SWAPPED):
            meet(ours, theirs)
    with pytest.raises(ValueError, match=SWAPPED):
        mv.gaussian.kl(mv.gaussian.fit(FRAME), mv.gaussian.fit(REVERSED))
    with pytest.raises(ValueError, match=SWAPPED):
        mv.gaussian.from_covariance(FRAME.mean(), REVERSED.cov())
    with pytest.raises(ValueError, match="Column 0 is 'a' in last_fit, but 'd' in X"):
        E.GaussianMixture(warm_start=True).fit(FRAME).fit(REVERSED)


@pytest.mark.parametrize("make", [pl.DataFrame, pa.record_batch, pa.table])
def test_other_libraries_frames(make):
    ours, theirs = (make(frame.to_dict("list")) for frame in (FRAME, REVERSED))
    moments = mv.stream.reduce(mv.moments.compute, [ours, ours])
    close(moments.mean, IRIS.mean(0))
    assert moments.feature_names == E.EmpiricalCovariance().fit(ours).model_.feature_names == NAMES
    with pytest.raises(ValueError, match=SWAPPED):
        mv.stream.reduce(mv.moments.compute, [ours, theirs])
    with pytest.raises(ValueError, match=SWAPPED):
        moments.merge(mv.moments.compute(theirs))


def test_single_rows_and_lists_of_them():
    g = mv.gaussian.fit(FRAME)
    close(mv.gaussian.logpdf(g, FRAME.iloc[0]), mv.gaussian.logpdf(g, IRIS[0]))
    for rows in REVERSED.iloc[0], [FRAME.iloc[0], REVERSED.iloc[0]]:
        with pytest.raises(ValueError, match=SWAPPED):
            mv.gaussian.logpdf(g, rows)


def test_names_follow_the_columns_that_are_kept():
    g, moments = mv.gaussian.fit(FRAME), mv.moments.compute(FRAME)
    assert mv.gaussian.marginal(g, [2, 0]).feature_names == ("c", "a")
    assert mv.gaussian.condition(g, [-1, 1], np.ones(2)).feature_names == ("a", "c")
    assert mv.gaussian.project(g, np.eye(4)[::-1]).feature_names is None
    assert mv.moments.select(moments, [-1, 0]).feature_names == ("d", "a")
    assert jax.jit(mv.moments.select)(moments, np.array([3, 0])).feature_names is None
    assert mv.regression.from_moments(moments).feature_names == ("a", "b", "c")


def test_an_index_of_names_is_checked():
    g, moments = mv.gaussian.fit(FRAME), mv.regression.joint_moments(FRAME, 1.0 * SPECIES)
    ours = pd.Series([0.0, 1, 2, 3], index=NAMES)
    for use in (
        lambda values: mv.gaussian.project(g, values).mean,
        lambda values: mv.gaussian.project(g, values.to_frame()).mean,
        lambda values: mv.regression.from_moments(moments, ridge=1.0, penalty_factor=values).coef,
    ):
        close(use(ours), use(ours.reset_index(drop=True)))
        with pytest.raises(ValueError, match=SWAPPED):
            use(ours[::-1])
    condition = functools.partial(mv.gaussian.condition, g, [0, 3])
    close(condition(ours[["a", "d"]]).mean, condition([0.0, 3.0]).mean)
    with pytest.raises(ValueError, match=SWAPPED):
        condition(ours[["d", "a"]])


def test_joint_moments_name_the_targets_that_have_names():
    X, Y, joint = FRAME[["a", "b"]], FRAME[["c", "d"]], mv.regression.joint_moments
    assert joint(X, Y).feature_names == mv.stream.reduce(joint, (X, Y)).feature_names == NAMES
    assert joint(X, IRIS[:, 2:]).feature_names == ("a", "b")
    assert joint(X, IRIS[:, 2:]).merge(joint(X, Y)).feature_names == NAMES
    with pytest.raises(ValueError, match="Column 2 is 'd'"):
        joint(X, Y).merge(joint(X, Y[["d", "c"]]))
    model = mv.regression.fit(X, Y)
    errors = np.square(mv.regression.predict(model, X) - IRIS[:, 2:]).mean(0)
    close(mv.regression.mean_squared_error(model, joint(X, Y)), errors)
    with pytest.raises(ValueError, match="Column 0 is 'b'"):
        mv.regression.mean_squared_error(model, joint(X[["b", "a"]], Y))


@pytest.mark.parametrize(
    ("columns", "names"),
    [
        (range(4), (0, 1, 2, 3)),
        (list("aabc"), tuple("aabc")),
        (pd.period_range("2020", periods=4, freq="Y"), ("2020", "2021", "2022", "2023")),
    ],
)
def test_names_of_any_type_are_stored(columns, names, tmp_path):
    frame = pd.DataFrame(IRIS, columns=columns).convert_dtypes()
    g = mv.gaussian.fit(frame)
    mv.save(tmp_path / "g.npz", g)
    for copy in mv.load(tmp_path / "g.npz"), pickle.loads(pickle.dumps(g)):
        assert copy.feature_names == names
        with pytest.raises(ValueError, match="Column 0"):
            mv.gaussian.logpdf(copy, frame.iloc[:, ::-1])


def test_names_pass_through_transformations():
    moments = mv.moments.compute(FRAME)

    def loss(moments):
        return mv.gaussian.logpdf(mv.gaussian.from_moments(moments), IRIS).sum()

    def add(total, X):
        return total.merge(mv.moments.compute(X)), None

    assert jax.grad(loss, allow_int=True)(moments).feature_names == NAMES
    assert jax.lax.scan(add, moments, IRIS[None])[0].feature_names == NAMES
    other = mv.moments.compute(IRIS).replace(feature_names=FRAME.columns)
    assert jax.lax.cond(jnp.array(True), lambda: other, lambda: moments).feature_names == NAMES


def test_new_names_compile_nothing():
    traces = []
    same = compiled()(lambda moments: traces.append(1) or moments)
    found = [same(mv.moments.compute(X)).feature_names for X in (IRIS, FRAME, REVERSED)]
    assert (found, len(traces)) == ([None, NAMES, NAMES[::-1]], 1)


@pytest.mark.parametrize(
    "make", [E.LinearDiscriminantAnalysis, E.GaussianNB, E.LinearRegression, E.BernoulliNB]
)
def test_wrappers_check_numbered_columns(make, tmp_path):
    frame = pd.DataFrame(IRIS, columns=[400, 410, 420, 430])
    fitted, swapped = make().fit(frame, SPECIES), frame[[410, 400, 420, 430]]
    mv.save(tmp_path / "fitted.npz", fitted)
    for wrapper in fitted, mv.load(tmp_path / "fitted.npz"), pickle.loads(pickle.dumps(fitted)):
        assert not hasattr(wrapper, "feature_names_in_")
        close(wrapper.predict(frame), wrapper.predict(IRIS))
        with pytest.raises(ValueError, match="Column 0 is 410 in X, but 400"):
            wrapper.predict(swapped)
    with pytest.raises(ValueError, match="Column 0 is 410 in X, but 400"):
        fitted.partial_fit(IRIS, SPECIES).partial_fit(swapped, SPECIES)
    close(fitted.fit(swapped, SPECIES).predict(swapped), fitted.predict(swapped.to_numpy()))


@pytest.mark.parametrize(
    ("make", "method"),
    [(E.GaussianMixture, "predict"), (E.GaussianImputer, "transform"), (E.OAS, "mahalanobis")],
)
def test_wrappers_with_no_labels_check_numbered_columns(make, method):
    frame = pd.DataFrame(IRIS)
    with pytest.raises(ValueError, match="Column 0 is 3 in X, but 0"):
        getattr(make().fit(frame), method)(frame.iloc[:, ::-1])


@pytest.mark.parametrize(
    "names",
    [
        [0.5, 1.0, 1.5, 2.0],
        pd.MultiIndex.from_product([["a", "b"], [1, 2]]),
        pd.date_range("2020", periods=4),
    ],
    ids=["floats", "tuples", "dates"],
)
def test_wrappers_check_names_of_any_type(names):
    frame = pd.DataFrame(IRIS, columns=names)
    wrapper = E.LinearDiscriminantAnalysis().fit(frame, SPECIES)
    assert wrapper.score(frame, SPECIES) == 0.98
    with pytest.raises(ValueError, match="Column 0 is"):
        wrapper.predict(frame.iloc[:, ::-1])


def test_a_target_that_is_a_frame_is_checked():
    with pytest.raises(ValueError, match="Column 0 is 'd' in target"):
        mv.gaussian.fit(FRAME, shrinkage=0.5, target=REVERSED.cov())


def test_a_wrapper_names_every_record_that_it_holds():
    wrapper = E.LinearDiscriminantAnalysis().fit(FRAME, SPECIES).partial_fit(FRAME, SPECIES)
    assert wrapper.moments_.feature_names == wrapper.projection_.feature_names == NAMES
    assert wrapper.fit(IRIS, SPECIES).model_.feature_names is None


@pytest.mark.parametrize("wrapper", [E.LinearRegression, E.Ridge])
def test_a_regression_wrapper_checks_the_columns_of_its_targets(wrapper, tmp_path):
    X, y = FRAME.iloc[:, :2], FRAME.iloc[:, 2:]
    mv.save(tmp_path / "fitted.npz", wrapper().fit(X, y).partial_fit(X, y.to_numpy()))
    fitted, swapped = mv.load(tmp_path / "fitted.npz"), y.iloc[:, ::-1]
    for method in fitted.partial_fit, fitted.score:
        with pytest.raises(ValueError, match=r"Column 0 is .* in y, but .* in the fit"):
            method(X, swapped)
    assert fitted.moments_.weight == 300
    assert fitted.fit(X, swapped).score(X, swapped) > 0.5
