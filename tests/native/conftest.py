import jax
import pytest

from mvjax._src.native.library import instruction_sets


@pytest.fixture(params=instruction_sets())
def build(request):
    """Each build of the kernels that this machine can run, with the CPU as the default device."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield request.param
