import numpy as np
from support import IRIS, SPECIES, close

from mvjax.bench import samples
from mvjax.bench.samples import Case


def test_rows_come_from_their_classes_normals():
    X, y, *_, means, covariances = samples.draw(Case(30_001, 3, 2, shared=True))
    assert (X.dtype, np.bincount(y).tolist()) == (np.float32, [15_001, 15_000])
    np.testing.assert_allclose(X[y == 1].mean(0), means[1], atol=0.05)
    np.testing.assert_allclose(np.cov((X - means[y]).T), covariances[0], atol=0.05)


def test_uneven_classes_differ_500_fold():
    assert np.bincount(samples.draw(Case(501, 1, 2, uneven=True)).y).tolist() == [500, 1]


def test_a_periodic_case_repeats_its_rows_and_not_its_normals():
    case = samples.periodic(3, 2, 2, period=7)
    one = samples.draw(case, "offset")
    whole = one.on_device(case.repeats)
    for repeated, period in zip(whole[:4], one[:4], strict=True):
        np.testing.assert_array_equal(repeated, np.concatenate([period] * 3))
    np.testing.assert_array_equal(whole.means, one.means)


def test_given_rows_get_definite_covariances_whatever_their_rank():
    X = np.c_[IRIS[:, [0, 0]], np.ones(150)]
    sample = samples.of_rows(Case(150, 3, 3, "float64"), X, SPECIES, SPECIES)
    close(sample.means, [X[label == SPECIES].mean(0) for label in range(3)])
    assert np.linalg.eigvalsh(sample.covariances).min() > 0.01
