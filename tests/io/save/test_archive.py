import io
import json
import stat
import subprocess
import sys
import tracemalloc
import zipfile

import chex
import jax
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.covariance import OAS
from sklearn.linear_model import Ridge
from support import IRIS, SPECIES, TESTS, blobs, close

import mvjax as mv
from mvjax import estimators as E
from mvjax._src.core.records import RECORDS

FORMAT_1 = TESTS / "format-1"
"""Files that every release must open. They were fitted to ``FRAME``; never write them again."""
FORMAT_2 = FORMAT_1.with_name("format-2")
"""Likewise for what format 2 changed or added, with the answers to ``QUESTIONS``."""
LOW_RANK = [FORMAT_1.with_name(name) for name in ("format-2-low-rank", "format-3")]
"""Likewise for low-rank models, whose fields format 3 changed. ``WIDE_FITS`` made them."""
FORMAT_4 = FORMAT_1.with_name("format-4")
"""Likewise for 20 targets, with a ridge for each. ``TARGETS`` were fitted to ``FRAME``."""
FORMAT_5 = FORMAT_1.with_name("format-5")
"""Likewise for names of features, and low-rank models with no rows. ``FITS_5`` made them."""
RELEASED = {path.stem for path in FORMAT_1.iterdir()}

FRAME = pd.DataFrame(np.round(10 * IRIS), columns=list("abcd"))
NAMES = np.array(["x", "y", "z"], object)[SPECIES]
SINGULAR = np.c_[FRAME, FRAME.a + FRAME.b][::30]
NEW = SINGULAR[:, :4] + np.eye(5, 4)
TARGETS, ALPHAS = np.cos(np.outer(SPECIES + IRIS[:, 0], np.arange(1, 21))), np.arange(1.0, 21)
WIDE = np.sin(np.arange(6 * 64).reshape(6, 64) ** 2.0)
QUESTIONS = {
    "Discriminant": lambda m: mv.discriminant.mahalanobis_sq(m, WIDE[:, ::-1]),
    "Fisher": lambda m: mv.fisher.transform(m, NEW),
    "Gaussian": lambda g: mv.gaussian.logpdf(g, SINGULAR),
    "GaussianMixture": lambda w: w.score_samples(NEW),
    "LinearDiscriminantAnalysis": lambda w: w.decision_function(WIDE[:, ::-1]),
    "Mixture": lambda m: mv.mixture.logpdf(m, NEW),
}
WIDE_LABELS = np.arange(6) % 2
WIDE_FITS = {
    "normal": lambda X: mv.gaussian.fit(X, ridge=0.1),
    "smoothed": lambda X: mv.discriminant.fit(X, WIDE_LABELS, 2, kind="linear", smoothing=0.1),
    "shrunk": lambda X: mv.discriminant.fit(X, WIDE_LABELS, 2, shrinkage=0.3, target="spherical"),
    "diagonal": lambda X: mv.discriminant.fit(X, WIDE_LABELS, 2, shrinkage=0.3, target="diagonal"),
}
WIDE_FRAME = pd.DataFrame(WIDE)
REDUNDANT = FRAME.assign(e=FRAME.a + FRAME.b)
FITS_5 = {
    "Moments": lambda: mv.moments.by_class(FRAME, SPECIES, 3),
    "Gaussian": lambda: mv.gaussian.fit(REDUNDANT, allow_singular=True),
    "Discriminant": lambda: mv.discriminant.fit(WIDE_FRAME, WIDE_LABELS, 2, shrinkage=0.3),
    "Regression": lambda: mv.regression.fit(REDUNDANT, TARGETS[:, 0]),
    "GaussianDiscriminant": lambda: E.GaussianDiscriminant(shrinkage=0.3).fit(WIDE, WIDE_LABELS),
}
QUESTIONS_5 = {
    "Moments": lambda m: m.covariance(),
    "Gaussian": lambda g: mv.gaussian.logpdf(g, REDUNDANT[::30]),
    "Discriminant": lambda m: mv.discriminant.scores(m, WIDE_FRAME**2),
    "Regression": lambda m: mv.regression.predict(m, REDUNDANT[::30]),
    "GaussianDiscriminant": lambda w: w.partial_fit(WIDE**2, WIDE_LABELS).decision_function(WIDE),
}


def response(wrapper):
    method = next(
        m for m in ("predict_proba", "predict", "transform", "mahalanobis") if hasattr(wrapper, m)
    )
    return getattr(wrapper, method)(FRAME[::10])


def saved(model):
    file = io.BytesIO()
    mv.save(file, model)
    return file.getvalue()


def opened(content):
    return mv.load(io.BytesIO(content))


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, compression=zipfile.ZIP_STORED):
    """A file with the right checksums, whatever its members hold."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def test_every_record_and_wrapper_has_a_saved_copy():
    own = {name for name, cls in RECORDS.items() if cls.__module__.startswith("mvjax.")}
    assert {path.stem for path in FORMAT_2.iterdir()} == {*QUESTIONS, "answers"}
    assert {*own, *E.__all__} - RELEASED - QUESTIONS.keys() == set()


@pytest.mark.parametrize("name", QUESTIONS)
def test_files_of_format_2_answer_as_they_did(name):
    model = mv.load(FORMAT_2 / f"{name}.npz")
    assert type(model).__name__ == name
    with np.load(FORMAT_2 / "answers.npz") as answers:
        close(QUESTIONS[name](model), answers[name])
    np.testing.assert_array_equal(QUESTIONS[name](opened(saved(model))), QUESTIONS[name](model))


@pytest.mark.parametrize("folder", LOW_RANK, ids=lambda path: path.name)
@pytest.mark.parametrize("name", [*WIDE_FITS, "stack"])
def test_low_rank_files_hold_the_densities_of_their_rows(folder, name):
    model, rows = mv.load(folder / f"{name}.npz"), np.c_[WIDE[:, 1:], np.ones(6)]
    if name == "stack":  # of "shrunk", along the last axis; these rows are its first problem
        model, name = jax.tree.map(lambda a: a[..., 0], model), "shrunk"
    score = mv.gaussian.logpdf if name == "normal" else mv.discriminant.log_joint
    new = WIDE[:, ::-1]
    if name in ("smoothed", "diagonal"):  # these leave the constant column with no variance
        assert (score(model, new) == -np.inf).all()
        new = np.c_[new[:, :-1], np.ones(6)]
    close(score(model, new), score(WIDE_FITS[name](rows), new))
    with np.load(LOW_RANK[0] / "answers.npz") as answers:
        close(score(model, new), answers[name])


@pytest.mark.parametrize("name", sorted(RELEASED & RECORDS.keys()))
def test_records_of_format_1_open_and_round_trip_bit_for_bit(name, tmp_path):
    with jax.enable_x64(False):
        record = mv.load(FORMAT_1 / f"{name}.npz")
        mv.save(tmp_path / "again", record)
        again = mv.load(tmp_path / "again")
    assert type(record) is RECORDS[name]
    assert repr(again).endswith("status=OK)")
    assert {leaf.dtype for leaf in jax.tree.leaves(again) if leaf.dtype.kind == "f"} == {
        np.dtype(float)
    }
    chex.assert_trees_all_equal(again, record, strict=True)


@pytest.mark.parametrize("name", sorted(RELEASED & set(E.__all__)))
def test_wrappers_of_format_1_open_and_respond_as_they_did(name):
    wrapper = mv.load(FORMAT_1 / f"{name}.npz")
    assert wrapper.feature_names_in_.tolist() == list("abcd")
    with np.load(FORMAT_1 / "responses.npz") as responses:
        close(response(wrapper), responses[name], 1e-12)


def test_files_of_format_4_hold_a_ridge_for_each_target():
    moments, model, wrapper = (
        mv.load(FORMAT_4 / f"{name}.npz") for name in ("Moments", "Regression", "Ridge")
    )
    expected = Ridge(ALPHAS).fit(FRAME, TARGETS).coef_
    close(mv.regression.from_moments(moments, ridge=model.ridge).coef.T, expected)
    close(model.coef.T, expected)
    close(wrapper.coef_, expected)
    twice = Ridge(ALPHAS / 2).fit(FRAME, TARGETS).coef_
    close(wrapper.partial_fit(FRAME, TARGETS).coef_, twice)


@pytest.mark.parametrize("name", FITS_5)
def test_files_of_format_5_answer_as_new_fits_do(name):
    model, fitted = mv.load(FORMAT_5 / f"{name}.npz"), FITS_5[name]()
    if name in RECORDS:  # which compares the names of the features too
        assert jax.tree.structure(model) == jax.tree.structure(fitted)
    close(QUESTIONS_5[name](model), QUESTIONS_5[name](fitted))


def test_saved_moments_keep_the_error_that_subtraction_left():
    """The file is of float32 rows 1e4, 4e2 and iris's first column, less the first of them."""
    rest = mv.load(FORMAT_5 / "subtracted.npz")
    assert rest.status == mv.Status.OK
    second = mv.moments.compute(np.float32([[4e2]]))
    assert mv.moments.subtract(rest, second).status == mv.Status.CANCELLED


def test_a_loaded_wrapper_keeps_its_labels_and_goes_on_fitting(tmp_path):
    first = E.LinearDiscriminantAnalysis(priors=np.array([0.2, 0.3, 0.5])).fit(
        FRAME[::2], NAMES[::2]
    )
    mv.save(tmp_path / "half.npz", first)
    resumed = mv.load(tmp_path / "half.npz").partial_fit(FRAME[1::2], NAMES[1::2])
    assert resumed.predict(FRAME[::50]).tolist() == ["x", "y", "z"]
    close(resumed.coef_, first.fit(FRAME, NAMES).coef_)


def test_a_file_in_which_numpy_stored_a_keyword_opens():
    members = members_of(FORMAT_2 / "Gaussian.npz")
    model = opened(zipped({"allow_pickle.npy": npy(False)} | members))
    chex.assert_trees_all_equal(model, mv.load(FORMAT_2 / "Gaussian.npz"))
    assert "allow_pickle.npy" not in members_of(io.BytesIO(saved(model)))


def test_saved_moments_merge_with_new_ones():
    merged = mv.load(FORMAT_1 / "Moments.npz").merge(mv.moments.compute(IRIS))
    close(merged.covariance(), np.cov(np.r_[FRAME, IRIS].T, ddof=0))


def test_cut_foreign_and_newer_files(tmp_path):
    path, whole = tmp_path / "model.npz", (FORMAT_1 / "Gaussian.npz").read_bytes()
    mean = np.asarray(mv.load(FORMAT_1 / "Gaussian.npz").mean).tobytes()
    for content in b"", b"hello", whole[:100], whole[:-10], whole.replace(mean, mean[::-1]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="cut short, damaged"):
            mv.load(path)
    for arrays, message in [
        ({"x": IRIS}, "not an mvjax file"),
        ({"mvjax": np.array([print], object)}, "not an mvjax file"),
        ({"mvjax": json.dumps({"format": 99})}, "format 99, newer"),
        ({"mvjax": json.dumps({"format": 1, "model": ["wrapper", ["eval", {}]]})}, "damaged"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match=message):
            mv.load(path)


@pytest.mark.parametrize("path", [FORMAT_1 / "GaussianNB.npz", FORMAT_2 / "Mixture.npz"])
def test_a_file_with_changed_bytes_gives_the_same_model_or_an_error(path):
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    expected, refused = members_of(io.BytesIO(saved(mv.load(path)))), 0
    for _ in range(400):
        content, at = bytearray(whole), rng.integers(len(whole))
        removed, added = [(1, 1), (4, 4), (3, 0), (0, 3)][rng.integers(4)]
        content[at : at + removed] = rng.bytes(added)
        try:
            model = opened(content)
        except ValueError:
            refused += 1
        else:
            assert members_of(io.BytesIO(saved(model))) == expected
    assert 300 < refused < 400


def test_a_changed_digit_of_a_shape_is_noticed_in_a_long_member():
    moments = mv.load(FORMAT_1 / "Moments.npz")
    stack = jax.tree.map(lambda a: np.broadcast_to(a, (900, *a.shape)), moments)
    with pytest.raises(ValueError, match="damaged"):
        opened(saved(stack).replace(b"(900, 4, 4)", b"(900, 4, 3)"))


@pytest.mark.parametrize(
    "path",
    [FORMAT_2 / f"{name}.npz" for name in ("Discriminant", "Gaussian", "Mixture", "Fisher")]
    + [LOW_RANK[1] / "shrunk.npz"]
    + [FORMAT_1 / f"{name}.npz" for name in ("Counts", "Moments", "Regression", "Summary")],
    ids=lambda path: path.stem,
)
def test_any_array_of_the_wrong_shape_or_type_is_refused(path):
    members = members_of(path)
    for name in members.keys() - {"mvjax.npy"}:
        array = np.load(io.BytesIO(members[name]))
        longer = np.concatenate([array, array], -1) if array.ndim else array[None]
        other_type = {"f": int, "i": bool, "b": float}[array.dtype.kind]
        for wrong in longer, array[None], array.astype(other_type):
            with pytest.raises(ValueError, match="damaged"):
                opened(zipped(members | {name: npy(wrong)}))


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("Discriminant", '"quadratic"', '"linear"'),
        ("Discriminant", '"quadratic"', '"cubic"'),
        ("Discriminant", '"slopes": null', '"slopes": ["jax", "1"]'),
        ("Moments", '"diagonal": false', '"diagonal": true'),
        ("Moments", '"pooled": false', '"pooled": "no"'),
        ("Discrete", "[4, 4, 4, 4]", "[4, 4, 4, 3]"),
        ("GaussianNB", '["x", "y", "z"]', '["x", "y"]'),
        ("GaussianNB", '"n_features_in_": 4', '"n_features_in_": 3'),
    ],
)
def test_settings_that_disagree_with_the_arrays_are_refused(name, right, wrong):
    members = members_of(FORMAT_1 / f"{name}.npz")
    header = np.load(io.BytesIO(members["mvjax.npy"])).item()
    with pytest.raises(ValueError, match="damaged"):
        opened(zipped(members | {"mvjax.npy": npy(header.replace(right, wrong))}))


def test_limits_come_before_allocation():
    members = members_of(FORMAT_2 / "Gaussian.npz")

    def declaring(shape, descr="<f8"):
        file = io.BytesIO()
        header = {"descr": descr, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        return zipped(members | {"1.npy": file.getvalue()})

    deep = '{"format": 2, "model": ' + '["list", [' * 5000 + "]]" * 5000 + "}"
    unused = members | {"unused.npy": npy(np.zeros(2**26, np.uint8))}
    files = [
        declaring((10**9,)),
        declaring((10**12, 0)),
        declaring((10**12,), "<U0"),
        zipped(unused, zipfile.ZIP_DEFLATED),
        zipped(members | {"unused.npy": npy(0)}),
        zipped({"mvjax.npy": npy(deep)}),
    ]
    tracemalloc.start()
    try:
        for content in files:
            with pytest.raises(ValueError, match="damaged"):
                opened(content)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    assert opened(zipped(members, zipfile.ZIP_DEFLATED)).mean.shape == (5,)


@pytest.mark.parametrize("batch", [(2,), (2, 1), (0,)])
def test_stacks_round_trip(batch):
    for name in "Discriminant", "Gaussian", "Mixture":
        one = mv.load(FORMAT_2 / f"{name}.npz")
        stack = jax.tree.map(lambda a: np.broadcast_to(a, batch + a.shape), one)
        chex.assert_trees_all_equal(opened(saved(stack)), stack, strict=True)


MAPPED = {
    "cast": lambda: jax.tree.map(
        lambda a: a.astype("float32"), mv.discriminant.fit(IRIS, SPECIES, 3)
    ),
    "one_class": lambda: jax.tree.map(lambda a: a[1], mv.moments.by_class(IRIS, SPECIES, 3)),
    "last_axis": lambda: jax.vmap(mv.gaussian.fit, out_axes=-1)(IRIS.reshape(3, 50, 4)),
}
"""What the first release ran to write tests/format-1-mapped. Never write those files again."""


@pytest.mark.parametrize("name", MAPPED)
def test_records_that_users_cast_sliced_or_stacked_open_from_either_format(name):
    record = MAPPED[name]()
    chex.assert_trees_all_equal(opened(saved(record)), record, strict=True)
    released = mv.load(FORMAT_1.with_name("format-1-mapped") / f"{name}.npz")
    chex.assert_trees_all_close(*(jax.tree.leaves(r)[:4] for r in (released, record)), rtol=1e-6)


def test_a_record_that_would_not_open_is_not_saved():
    with pytest.raises(ValueError, match=r"Fisher\.mean"):
        saved(mv.load(FORMAT_2 / "Fisher.npz").replace(mean=np.zeros(3)))


def test_saving_keeps_the_mode_and_the_link(tmp_path):
    target, link, g = tmp_path / "v1.npz", tmp_path / "latest", mv.load(FORMAT_2 / "Gaussian.npz")
    target.touch(0o600)
    link.symlink_to(target.name)
    mv.save(link, g)
    assert link.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    chex.assert_trees_all_equal(mv.load(target), g)


def test_open_files_are_used_and_left_open(tmp_path):
    g = mv.load(FORMAT_2 / "Gaussian.npz")
    with open(tmp_path / "model", "wb") as file:
        mv.save(file, g)
        assert not file.closed
    with open(tmp_path / "model", "rb") as file:
        chex.assert_trees_all_equal(mv.load(file), g)
        assert not file.closed


def test_a_subclass_comes_back_as_its_wrapper_with_its_requests():
    class Tagged(E.Ridge):
        pass

    wrapper = Tagged()
    vars(wrapper).update(vars(mv.load(FORMAT_1 / "Ridge.npz")), tag="mine")
    with sklearn.config_context(enable_metadata_routing=True):
        again = opened(saved(wrapper.set_fit_request(sample_weight="w")))
        assert sklearn.clone(again).get_metadata_routing().fit.requests == {"sample_weight": "w"}
    assert (type(again), again.tag) == (E.Ridge, "mine")
    np.testing.assert_array_equal(response(again), response(wrapper))


def test_a_subclass_that_would_behave_otherwise_is_refused_with_a_remedy_that_works():
    class Doubling:
        def predict(self, X):
            return 2 * super().predict(X)

    class Doubled(Doubling, E.Ridge):
        pass

    class Preset(E.Ridge):
        def __init__(self):
            super().__init__(alpha=3.0)

        def describe(self):
            return "a ridge of 3"

    mine, plain, again = Doubled(), E.Ridge(), Doubled()
    vars(mine).update(vars(mv.load(FORMAT_1 / "Ridge.npz")))
    with pytest.raises(TypeError, match=r"Doubled overrides predict\..*vars\(plain\)"):
        saved(mine)
    vars(plain).update(vars(mine))
    vars(again).update(vars(opened(saved(plain))))
    np.testing.assert_array_equal(response(again), response(mine))
    assert opened(saved(Preset())).alpha == 3


@pytest.mark.parametrize("alias", [None, False, True])
def test_every_kind_of_request_is_kept(alias):
    with sklearn.config_context(enable_metadata_routing=True):
        wrapper = E.Ridge().set_fit_request(sample_weight=alias)
        assert opened(saved(wrapper)).get_metadata_routing().fit.requests["sample_weight"] is alias


def test_paths_in_bytes_and_long_names(tmp_path):
    g = mv.load(FORMAT_2 / "Gaussian.npz")
    for path in bytes(tmp_path / "model"), tmp_path / ("m" * 250):
        mv.save(path, g)
        chex.assert_trees_all_equal(mv.load(path), g)


def test_two_models_in_one_file_are_not_taken_for_one():
    file, first = io.BytesIO(), mv.load(FORMAT_2 / "Gaussian.npz")
    mv.save(file, first)
    between = file.tell()
    mv.save(file, mv.load(FORMAT_2 / "Fisher.npz"))
    with pytest.raises(ValueError, match="two were saved"):
        opened(file.getvalue())
    file.seek(between)
    assert type(mv.load(file)).__name__ == "Fisher"


def test_slopes_follow_the_fields_that_are_replaced():
    model = mv.load(FORMAT_1 / "LinearDiscriminantAnalysis.npz").model_
    means, covariance = np.asarray(model.means)[::-1] + 1, np.asarray(model.covariances)[0]
    expected = np.linalg.solve(covariance, (means - np.asarray(model.centre)).T).T
    close(model.replace(means=means).slopes, expected)
    close(jax.jit(lambda m: m.replace(means=means))(model).slopes, expected)
    close(model.replace(centre=model.means[0]).slopes[0], np.zeros(4))
    wider = model.replace(covariances=4 * model.covariances, whiteners=model.whiteners / 2)
    close(wider.slopes, model.slopes / 4)
    stack = jax.tree.map(lambda a: a[None], model)
    close(stack.replace(means=means[None]).slopes, expected[None])
    assert jax.tree.map(lambda _: 0, model).replace(centre=None).slopes == 0
    with pytest.raises(ValueError, match="means and centre"):
        model.replace(means=means[:2])


def test_leaves_go_through_a_serialiser_that_knows_only_lists_of_arrays():
    model = mv.load(FORMAT_2 / "Mixture.npz")
    stored = [npy(leaf) for leaf in jax.tree.leaves(model)]
    template = jax.eval_shape(lambda: model)
    leaves = [np.load(io.BytesIO(content)) for content in stored]
    again = jax.tree.unflatten(jax.tree.structure(template), leaves)
    np.testing.assert_array_equal(QUESTIONS["Mixture"](again), QUESTIONS["Mixture"](model))


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path, g = tmp_path / "model.npz", mv.load(FORMAT_1 / "Gaussian.npz")
    path.write_text("old")

    def full_disk(file, **_):
        file.write(b"half")
        raise OSError("No space left")

    with pytest.raises(TypeError, match="without pickle"):
        mv.save(path, E.LinearDiscriminantAnalysis(covariance_estimator=OAS()))
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        mv.save(path, g)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_exported_scorers_run_at_any_batch_size_without_mvjax(tmp_path):
    X = blobs(140_001)[0]
    np.save(tmp_path / "rows.npy", X)
    models = [
        mv.discriminant.fit(IRIS, SPECIES, 3, kind=k)
        for k in ("quadratic", "linear", "naive_bayes")
    ]
    score = jax.jit(lambda X: [mv.discriminant.predict_log_proba(model, X) for model in models])
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), np.float64)
    (tmp_path / "scorer").write_bytes(jax.export.export(score)(rows).serialize())
    script = (
        "import sys; sys.modules['mvjax'] = None; import jax, numpy as np;"
        "jax.config.update('jax_enable_x64', True);"
        "scorer = jax.export.deserialize(bytearray(open('scorer', 'rb').read()));"
        "X = np.load('rows.npy');"
        "np.savez('out.npz', one=scorer.call(X[:1]), all=scorer.call(X))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    with np.load(tmp_path / "out.npz") as out:
        close(out["all"], score(X))
        close(out["one"], out["all"][:, :1])
