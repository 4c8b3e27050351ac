"""The checks that every DistributedOptimizer shares."""

import math

import numpy as np
import pytest

from halay._api.gradient_options import check_passes


@pytest.mark.parametrize("passes", [0, -1, 0.5, 2.5, math.inf, math.nan])
def test_passes_that_no_count_would_reach_are_refused(passes):
    with pytest.raises(ValueError, match="backward_passes_per_step must be 1 or more, and a whole number"):
        check_passes(passes)


@pytest.mark.parametrize("passes", [2, 64 / 32, np.int64(2)])
def test_a_whole_number_of_any_type_is_taken(passes):
    assert check_passes(passes) == 2
