"""Block sizes."""

import pytest

from mvjax._src.ops.runtime.config import for_cores


@pytest.mark.parametrize("cores", [16, 64])
def test_each_core_gets_the_share_of_a_block_that_two_do(cores):
    assert for_cores(cores).block_rows(64) / cores == for_cores(2).block_rows(64) / 2
    assert for_cores(cores).few_bins == "product"
