import json
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.covariance import OAS
from support import IRIS, SPECIES, blobs, close

import mvjax as mv
from mvjax import estimators as E
from mvjax._core.records import RECORDS

FORMAT_1 = Path(__file__).with_name("format-1")
"""Files that every release must open. They were fitted to ``FRAME``; never write them again."""

FRAME = pd.DataFrame(np.round(10 * IRIS), columns=list("abcd"))
NAMES = np.array(["x", "y", "z"], object)[SPECIES]


def response(wrapper):
    method = next(
        m for m in ("predict_proba", "predict", "transform", "mahalanobis") if hasattr(wrapper, m)
    )
    return getattr(wrapper, method)(FRAME[::10])


@pytest.mark.parametrize("name", [name for name in RECORDS if name != "Record"])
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


@pytest.mark.parametrize("name", E.__all__)
def test_wrappers_of_format_1_open_and_respond_as_they_did(name):
    wrapper = mv.load(FORMAT_1 / f"{name}.npz")
    assert wrapper.feature_names_in_.tolist() == list("abcd")
    with np.load(FORMAT_1 / "responses.npz") as responses:
        close(response(wrapper), responses[name], 1e-12)


def test_a_loaded_wrapper_keeps_its_labels_and_goes_on_fitting(tmp_path):
    first = E.LinearDiscriminantAnalysis(priors=np.array([0.2, 0.3, 0.5])).fit(
        FRAME[::2], NAMES[::2]
    )
    mv.save(tmp_path / "half.npz", first)
    resumed = mv.load(tmp_path / "half.npz").partial_fit(FRAME[1::2], NAMES[1::2])
    assert resumed.predict(FRAME[::50]).tolist() == ["x", "y", "z"]
    close(resumed.coef_, first.fit(FRAME, NAMES).coef_)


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
