"""What the base install can do. It also checks each wheel that cibuildwheel makes."""

import numpy as np

import halay.numpy as hvd
import horovod

hvd.init()
rank, size = hvd.rank(), hvd.size()
total = size * (size + 1) // 2
assert size == 2 and horovod.__version__

for dtype in ("float16", "float32", "float64", "int8", "int64", "complex64"):
    for length in (1, 1_000_003):
        values = (np.arange(length) % 7).astype(dtype)
        assert np.array_equal(hvd.allreduce(values * (rank + 1), op=hvd.Sum), values * total)

columns = np.arange(12.0).reshape(3, 4).T
averages = hvd.grouped_allreduce([columns + rank, np.full(2, float(rank))])
assert np.array_equal(averages[0], columns + 0.5) and averages[1].tolist() == [0.5, 0.5]
assert hvd.synchronize(hvd.allgather_async(np.full(rank + 1, rank))).tolist() == [0, 1, 1]
assert hvd.broadcast_object({"rank": rank}, root_rank=1) == {"rank": 1}
print("right on", hvd.cross_size())
