"""https://github.com/horovod/horovod/issues/3471

Sparse gradients are summed by gathering their rows, and a rank that had run out of data could not take part in that.
"""

import numpy as np
import pytest

import halay.numpy as hvd
from halay._api import calls
from halay._request import SPARSE_ROWS
from halay.numpy._arrays import ArrayAdapter


@pytest.mark.transports
@pytest.mark.ranks(3)
@pytest.mark.parametrize("rows", [0, 2, 300_000])
def test_a_joined_rank_adds_no_rows_to_a_sparse_sum(rows):
    def parts(rank):
        return [np.full((rows * rank, 2), rank, np.float32), np.arange(rows * rank)]

    for joined in range(3):
        if hvd.rank() != joined:
            found, _ = calls.allgather(
                ArrayAdapter(), parts(hvd.rank()), None, hvd.global_process_set, SPARSE_ROWS
            ).run()
            expected = zip(*(parts(rank) for rank in range(3) if rank != joined), strict=True)
            for gathered, theirs in zip(found, expected, strict=True):
                np.testing.assert_array_equal(gathered, np.concatenate(theirs))
        hvd.join()
