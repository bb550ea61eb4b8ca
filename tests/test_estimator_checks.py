import jax
import pytest
from sklearn.utils.estimator_checks import check_estimator

from mvjax import estimators


@pytest.fixture(autouse=True, scope="module")
def _quick_compilation():
    """The checks use hundreds of tiny shapes, so compiling is nearly all of their time."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", estimators.__all__)
def test_scikit_learns_checks(name):
    results = check_estimator(getattr(estimators, name)(), on_fail=None)
    assert len(results) > 40
    assert not {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
