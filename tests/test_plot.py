"""What the plots draw, read back from Matplotlib and compared with SciPy and the predictions."""

import functools
import subprocess
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import chi2
from sklearn.datasets import load_iris

import mvjax as mv
from mvjax import estimators, plot

IRIS, Y = load_iris(return_X_y=True)
X = IRIS[:, :2]
SPECIES = np.array(["setosa", "versicolor", "virginica"])


@pytest.fixture(autouse=True)
def _figures():
    plt.close("all")  # docstring examples leave theirs open
    plt.switch_backend("Agg")
    yield
    plt.close("all")


@functools.cache
def fitted(kind="quadratic"):
    return mv.discriminant.fit(X, Y, 3, kind=kind)


def new_axis():
    return plt.subplots()[1]


def distances(line, mean, covariance):
    return cdist(line.get_xydata(), [mean], "mahalanobis", VI=np.linalg.inv(covariance)) ** 2


def cells(ax):
    """The centre of each shaded cell, and the class drawn there."""
    (image,) = ax.images
    assert image.origin == "lower"
    labels, (left, right, bottom, top) = image.get_array(), image.get_extent()
    across = np.linspace(left, right, 2 * labels.shape[1] + 1)[1::2]
    up = np.linspace(bottom, top, 2 * labels.shape[0] + 1)[1::2]
    return np.stack(np.meshgrid(across, up), -1).reshape(-1, 2), labels.filled(-1).ravel()


def legend(ax):
    return ax.get_legend_handles_labels()[1]


def test_gaussian_outlines_hold_each_level():
    mean, covariance = np.array([1.0, -2.0]), np.array([[4.0, -1.5], [-1.5, 1.0]])
    ax = plot.ellipses(mv.gaussian.from_covariance(mean, covariance), level=[0.5, 0.99])
    for line, level in zip(ax.lines, [0.5, 0.99], strict=True):
        np.testing.assert_allclose(distances(line, mean, covariance), chi2.ppf(level, 2))
        points = line.get_xydata()
        np.testing.assert_allclose(points[0], points[-1])
        np.testing.assert_allclose(points[:-1].mean(0), mean)
    np.testing.assert_allclose(ax.collections[0].get_offsets(), [mean])


@pytest.mark.parametrize("kind", mv.discriminant.KINDS)
def test_class_outlines_follow_the_kind(kind):
    own = [np.cov(X[k == Y].T, ddof=0) for k in range(3)]
    pooled = np.mean(own, 0)
    expected = {
        "quadratic": own,
        "linear": [pooled] * 3,
        "naive_bayes": [np.diag(np.diag(S)) for S in own],
        "diagonal_linear": [np.diag(np.diag(pooled))] * 3,
        "spherical": [np.trace(pooled) / 2 * np.eye(2)] * 3,
    }.get(kind, [np.eye(2)] * 3)
    lines = plot.ellipses(fitted(kind)).lines
    for k, line in zip(range(3), lines, strict=True):
        found = distances(line, X[k == Y].mean(0), expected[k])
        np.testing.assert_allclose(found, chi2.ppf(0.95, 2))


@pytest.mark.parametrize("slopes", [(1, 2), (1, 0), (0, 1)])
def test_a_redundant_or_constant_column_flattens_the_ellipses(slopes):
    model = mv.discriminant.fit(np.outer(X[:, 0], slopes), Y, 3)
    ax = plot.ellipses(model)
    assert len(ax.lines) == 3
    for line in ax.lines:
        np.testing.assert_allclose(line.get_xydata() @ [slopes[1], -slopes[0]], 0, atol=1e-6)
    assert set(cells(plot.decision_regions(model, ax=new_axis()))[1]) == {0, 1, 2}


def test_a_class_with_no_rows_is_left_out():
    model = mv.discriminant.fit(X, np.where(Y == 1, 0, Y), 3)
    assert [line.get_color() for line in plot.ellipses(model).lines] == [
        plot.colour(0),
        plot.colour(2),
    ]
    assert legend(plot.decision_regions(model, ax=new_axis())) == ["0", "2"]


@pytest.mark.parametrize("kind", ["quadratic", "linear", "inner_product"])
def test_regions_are_the_predictions(kind):
    ax = plot.decision_regions(fitted(kind), X, Y, resolution=32)
    points, labels = cells(ax)
    np.testing.assert_array_equal(labels, mv.discriminant.predict(fitted(kind), points))
    for k, drawn in zip(range(3), ax.collections, strict=True):
        np.testing.assert_array_equal(drawn.get_offsets(), X[k == Y])
    low, high = np.transpose([ax.get_xlim(), ax.get_ylim()])
    assert ((low < X) & (high > X)).all()


def test_regions_fill_the_limits_and_keep_the_aspect():
    ax = new_axis()
    ax.set_aspect("equal")
    plot.decision_regions(fitted(), limits=((0, 9), (-1, 5)), resolution=32, ax=ax)
    assert tuple(ax.images[0].get_extent()) == (*ax.get_xlim(), *ax.get_ylim()) == (0, 9, -1, 5)
    assert ax.get_aspect() == 1


def test_rows_with_gaps_do_not_move_the_limits():
    whole = plot.decision_regions(fitted(), X, Y, resolution=32)
    rows, labels = np.vstack([X, [np.nan, 99.0]]), np.append(Y, 0)
    gappy = plot.decision_regions(fitted(), rows, labels, resolution=32, ax=new_axis())
    assert gappy.axis() == whole.axis()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["QuadraticDiscriminantAnalysis", "NearestCentroid"])
def test_a_wrapper_keeps_its_labels_names_and_precision(name):
    # Far enough from the origin that float32 could not tell the cells apart.
    frame = pd.DataFrame(X + 1e8, columns=["length", "width"])
    with jax.enable_x64(False):
        wrapper = getattr(estimators, name)().fit(frame, SPECIES[Y])
        ax = plot.decision_regions(wrapper, frame, SPECIES[Y], resolution=32)
    points, labels = cells(ax)
    predicted = wrapper.predict(pd.DataFrame(points, columns=frame.columns))
    np.testing.assert_array_equal(SPECIES[labels], predicted)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("length", "width")
    assert legend(ax) == legend(plot.ellipses(wrapper, ax=new_axis())) == SPECIES.tolist()


def test_two_fisher_coordinates_are_scattered_by_class():
    model = mv.fisher.fit(IRIS, Y, 3)
    ax = plot.fisher_projection(model, IRIS, Y, classes=pd.Series(SPECIES, index=[2, 1, 0]))
    expected = (IRIS - IRIS.mean(0)) @ np.asarray(model.directions)
    for k, drawn in zip(range(3), ax.collections, strict=True):
        np.testing.assert_allclose(drawn.get_offsets(), expected[k == Y], atol=1e-12)
    assert legend(ax) == SPECIES.tolist()


@pytest.mark.parametrize(("kept", "asked"), [(1, None), (None, 1)])
def test_one_fisher_coordinate_is_a_histogram_of_each_class(kept, asked):
    model = mv.fisher.fit(IRIS, Y, 3, n_components=kept)
    ax = plot.fisher_projection(model, IRIS, Y, n_components=asked)
    leading = np.asarray(mv.fisher.transform(model, IRIS))[:, 0]
    edges = np.linspace(leading.min(), leading.max(), 41)
    for k, bars in zip(range(3), ax.containers, strict=True):
        np.testing.assert_allclose([bar.get_x() for bar in bars], edges[:-1], atol=1e-12)
        np.testing.assert_array_equal(bars.datavalues, np.histogram(leading[k == Y], edges)[0])
        assert bars[0].get_facecolor()[:3] == plot.colour(k)


def test_a_class_has_one_colour_even_when_another_is_absent():
    expected, some = [plot.colour(k) for k in range(3)], Y > 0
    outlines = plot.ellipses(fitted(), ax=new_axis())
    regions = plot.decision_regions(fitted(), X, Y, resolution=32, ax=new_axis())
    projected = plot.fisher_projection(
        mv.fisher.fit(IRIS, Y, 3), IRIS[some], Y[some], ax=new_axis()
    )
    assert [line.get_color() for line in outlines.lines] == expected
    np.testing.assert_allclose(regions.images[0].to_rgba(np.arange(3))[:, :3], expected)
    assert [tuple(c.get_facecolor()[0, :3]) for c in regions.collections] == expected
    assert [tuple(c.get_facecolor()[0, :3]) for c in projected.collections] == expected[1:]


def test_colours_do_not_repeat():
    assert len({plot.colour(k) for k in range(100)}) == 100


def test_each_plot_draws_on_the_axis_given_or_the_current_one():
    for draw in [
        functools.partial(plot.ellipses, fitted()),
        functools.partial(plot.decision_regions, fitted(), resolution=32),
        functools.partial(plot.fisher_projection, mv.fisher.fit(IRIS, Y, 3), IRIS, Y),
    ]:
        given, current = new_axis(), new_axis()
        assert draw(ax=given) is given
        assert (given.has_data(), current.has_data()) == (True, False)
        assert draw() is current


@pytest.mark.parametrize("draw", [plot.ellipses, plot.decision_regions])
def test_models_that_cannot_be_drawn_are_refused(draw):
    with pytest.raises(ValueError, match="needs two features, but the model has 4"):
        draw(mv.discriminant.from_parameters(IRIS[:2]))
    with pytest.raises(ValueError, match="label is out of range"):
        draw(mv.discriminant.fit(X, Y + 1, 3))
    with pytest.raises(ValueError, match="Expected one Discriminant"):
        draw(jax.tree.map(lambda a: a[None], fitted()))
    with pytest.raises(ValueError, match="call fit first"):
        draw(estimators.GaussianNB())
    with pytest.raises(TypeError, match="Discriminant, or a wrapper of one; got Fisher"):
        draw(mv.fisher.fit(IRIS, Y, 3))
    with pytest.raises(ValueError, match="a name for each of 3"):
        draw(fitted(), classes=["a"])
    assert not plt.get_fignums()


@pytest.mark.parametrize("level", [0, 1, 95, np.nan, [], [0.5, -0.5]])
def test_bad_levels_are_refused(level):
    with pytest.raises(ValueError, match="level must be"):
        plot.ellipses(fitted(), level=level)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": X}, "both X and y"),
        ({"X": IRIS, "y": Y}, "rows × 2 features"),
        ({"X": X, "y": Y[1:]}, "one label a row"),
        ({"X": X, "y": Y + 1}, "y holds 3"),
        ({"limits": (0, 1)}, "limits must be"),
        ({"limits": ((1, 0), (0, 1))}, "limits must be"),
        ({"resolution": 1}, "resolution must be"),
    ],
)
def test_bad_arguments_to_regions_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        plot.decision_regions(fitted(), **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": X}, "rows × 4 features"),
        ({"y": Y - 1}, "whole numbers from 0"),
        ({"y": SPECIES[Y]}, "whole numbers from 0"),
        ({"n_components": 3}, "from 1 to 2"),
        ({"classes": SPECIES[:2]}, "y goes up to 2"),
    ],
)
def test_bad_arguments_to_the_projection_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        plot.fisher_projection(mv.fisher.fit(IRIS, Y, 3), **({"X": IRIS, "y": Y} | arguments))


def test_the_projection_needs_a_sound_fisher_model():
    with pytest.raises(ValueError, match="label is out of range"):
        plot.fisher_projection(mv.fisher.fit(IRIS, Y + 1, 3), IRIS, Y)
    with pytest.raises(TypeError, match="got Discriminant"):
        plot.fisher_projection(fitted(), X, Y)


def test_a_wrapper_is_projected_with_its_own_labels_and_columns():
    frame = pd.DataFrame(IRIS, columns=list("abcd"))
    wrapper = estimators.LinearDiscriminantAnalysis().fit(frame, SPECIES[Y])
    last = plot.fisher_projection(wrapper, frame, SPECIES[Y]).collections[-1]
    assert last.get_label() == "virginica"
    np.testing.assert_allclose(last.get_offsets(), wrapper.transform(frame)[100:], atol=1e-12)
    with pytest.raises(ValueError, match="Column 0 is 'b' in X, but 'a' in model"):
        plot.fisher_projection(wrapper, frame[list("bacd")], SPECIES[Y])


@pytest.mark.filterwarnings("error")
def test_names_are_drawn_as_given():
    names, frame = ["$0_$10", "_other", "$5 to $9"], pd.DataFrame(X, columns=["$a_$", "b"])
    model, projection = mv.discriminant.fit(frame, Y, 3), mv.fisher.fit(X, Y, 3)
    for ax in [
        plot.ellipses(model, classes=names, ax=new_axis()),
        plot.decision_regions(model, frame, Y, classes=names, ax=new_axis()),
        plot.fisher_projection(projection, X, Y, classes=names, ax=new_axis()),
        plot.fisher_projection(projection, X, Y, classes=names, n_components=1, ax=new_axis()),
    ]:
        texts = ax.legend().get_texts()
        ax.figure.canvas.draw()
        for text, name in zip(texts, names, strict=True):
            plain = ax.text(0, 0, name, parse_math=False, font=text.get_fontproperties())
            assert text.get_window_extent().width == pytest.approx(
                plain.get_window_extent().width, abs=1
            )


def test_imports_stay_apart():
    script = """
import sys
import mvjax
print("matplotlib" in sys.modules)
from mvjax import plot
print("sklearn" in sys.modules)
"""
    root = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.stdout.split() == ["False", "False"], done.stderr


def test_feature_effects_are_bars_by_name_with_the_largest_on_top():
    row = pd.DataFrame([[1.0, -3.0, np.inf, 0.5, 2.0]], columns=["a", "$0_$10", "c", "d", "_e"])
    for values in row, row.iloc[0]:
        ax = plot.feature_effects(values, top=4, ax=new_axis())
        ax.figure.canvas.draw()
        assert [bar.get_width() for bar in ax.patches] == [0, -3, 2, 1]
        assert (np.diff([bar.get_y() for bar in ax.patches]) < 0).all()
        names = [label.get_text().strip("\N{ZERO WIDTH SPACE}") for label in ax.get_yticklabels()]
        assert names == ["c", r"\$0_\$10", "_e", "a"]
        assert [text.get_text() for text in ax.texts] == ["inf", "", "", ""]
    with pytest.raises(ValueError, match="one row"):
        plot.feature_effects(IRIS)
    with pytest.raises(ValueError, match="each of 4 features"):
        plot.feature_effects(IRIS[0], names=["a"])
