"""gather, scatter and reduce."""

import numpy as np
import pytest

import halay.numpy as hvd
from tests.messages.test_values import everywhere


def rows_of(rank):
    return np.arange(rank * 60_000 * 2.0).reshape(-1, 2) + rank


@pytest.mark.ranks(1, 3)
@pytest.mark.transports
def test_values():
    rank, size = hvd.rank(), hvd.size()
    whole, splits = np.concatenate([rows_of(r) for r in range(size)]), [len(rows_of(r)) for r in range(size)]
    for root in range(size):
        is_root = rank == root
        for gathered in (hvd.gather(rows_of(rank), root), hvd.synchronize(hvd.gather_async(rows_of(rank), root))):
            assert np.array_equal(gathered, whole if is_root else np.empty((0, 2)))

        assert np.array_equal(hvd.scatter(gathered, root, splits if is_root else None), rows_of(rank))
        even = hvd.synchronize(hvd.scatter_async(np.arange(2 * size) * is_root, root))
        assert even.tolist() == [2 * rank, 2 * rank + 1]

        for count in (3, 200_000):
            own = np.arange(count) * (rank + 1.0)
            mean, most = hvd.reduce(own, root), hvd.synchronize(hvd.reduce_async(own, root, hvd.Max))
            assert np.array_equal(mean, np.arange(count * is_root) * (size + 1) / 2)
            assert np.array_equal(most, np.arange(count * is_root) * size)
            assert np.array_equal(own, np.arange(count) * (rank + 1.0))


@pytest.mark.ranks(3)
@everywhere
def test_the_root_is_a_rank_of_the_job():
    pair = hvd.add_process_set([1, 2])
    if pair.included():
        own = np.array([hvd.rank()])
        assert hvd.gather(own, 2, process_set=pair).tolist() == [[], [1, 2]][pair.rank()]
        assert hvd.reduce(own, 1, hvd.Sum, process_set=pair).tolist() == [[3], []][pair.rank()]
        assert hvd.scatter(np.array([5, 6]) * hvd.rank(), 2, process_set=pair) == [10, 12][pair.rank()]


@pytest.mark.ranks(2)
def test_errors_name_the_call_and_the_job_goes_on():
    rank, data = hvd.rank(), np.ones(3)
    with pytest.raises(hvd.MismatchError, match=r"^gather #1: .* has root_rank 0, .* has root_rank 1"):
        hvd.gather(data, rank)
    with pytest.raises(hvd.MismatchError, match=r"has called gather, .* has called scatter"):
        hvd.scatter(data, 0) if rank else hvd.gather(data, 0)
    with pytest.raises(hvd.MismatchError, match=r"has called allreduce, .* has called reduce"):
        hvd.reduce(data, 0) if rank else hvd.allreduce(data)
    with pytest.raises(hvd.MismatchError if rank else ValueError, match="scatter cannot divide 3 rows"):
        hvd.scatter(data, 0)
    with pytest.raises(ValueError, match="gather works on rows"):
        hvd.gather(np.float32(1), 0)
    with pytest.raises(ValueError, match="root_rank is 2"):
        hvd.reduce(data, 2)
    assert hvd.reduce(data, 1, hvd.Sum).tolist() == [2, 2, 2] * rank
