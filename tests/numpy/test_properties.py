"""Random calls against NumPy. Every rank draws all ranks' inputs from the same seed."""

import functools
import hashlib
import itertools

import numpy as np
import pytest

import halay.numpy as hvd

pytestmark = [pytest.mark.ranks(1, 2, 3, 4, 5), pytest.mark.transports]

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
DTYPES = ["float16", "float32", "float64", *INTEGERS, "complex64", "complex128", "bool"]
UFUNCS = {hvd.Sum: np.add, hvd.Average: np.add, hvd.Min: np.minimum, hvd.Max: np.maximum, hvd.Product: np.multiply}


def draw_shape(rng, least_dims=0):
    if rng.random() < 0.15:  # Long enough for several chunks.
        return (int(rng.integers(1, 400)), int(rng.integers(1, 900)))
    return tuple(int(n) for n in rng.choice([0, 1, 2, 3, 7, 16, 33], rng.integers(least_dims, 4)))


def draw_values(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    if dtype.kind == "c":  # Whole numbers, so that a product is exact with or without fused multiply-adds.
        return np.asarray(rng.integers(-4, 5, shape) + 1j * rng.integers(-4, 5, shape)).astype(dtype)
    return np.asarray(rng.random(shape) < 0.5 if dtype.kind == "b" else rng.normal(size=shape)).astype(dtype)


def relayout(array, rng):
    """The same values with other strides, which differ between ranks."""
    seed = rng.integers(1 << 30)
    rng = np.random.default_rng([seed, hvd.rank()])
    if not array.ndim or rng.random() < 0.4:
        return array.copy()
    order = rng.permutation(array.ndim)
    steps = rng.choice([1, 1, 2, -1], array.ndim)
    room = np.zeros([array.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)], array.dtype)
    view = room[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = array
    return view


def draw_op(rng, dtype):
    ops = [hvd.Sum, hvd.Product]
    ops += [] if dtype == "bool" else [hvd.Average]
    ops += [] if dtype.startswith("complex") else [hvd.Min, hvd.Max]
    return ops[rng.integers(len(ops))]


def reference(inputs, op, prescale=1.0, postscale=1.0):
    """Combines in rank order, with float16 widened, so the result is expected bit for bit."""
    dtype = inputs[0].dtype
    flat = [array.reshape(-1) for array in inputs]
    if op == hvd.Average and dtype.kind in "iu":
        total = sum(array.astype(object) for array in flat)
        return (np.sign(total) * (abs(total) // len(flat))).astype(dtype).reshape(inputs[0].shape)
    if dtype.kind in "iub":
        return functools.reduce(UFUNCS[op], flat).reshape(inputs[0].shape)
    wide = np.promote_types(dtype, np.float32)
    real = np.finfo(wide).dtype.type
    flat = [(array.astype(wide) * real(prescale)).astype(dtype).astype(wide) for array in flat]
    total = functools.reduce(UFUNCS[op], flat).view(real) * real(postscale)
    if op == hvd.Average:
        total = total / real(len(flat))
    return total.view(wide).astype(dtype).reshape(inputs[0].shape)


def draw_reduction(rng, least_dims=0):
    dtype = DTYPES[rng.integers(len(DTYPES))]
    shape = draw_shape(rng, least_dims)
    inputs = [draw_values(rng, shape, dtype) for _ in range(hvd.size())]
    options = {"op": draw_op(rng, dtype)}
    if dtype.startswith("float") and rng.random() < 0.4:
        options |= {"prescale_factor": rng.uniform(-2, 2), "postscale_factor": rng.uniform(-2, 2)}
    return relayout(inputs[hvd.rank()], rng), options, reference(inputs, *options.values())


def call(rng, name, *arguments, **options):
    """Each rank picks the blocking or the asynchronous form by itself."""
    if np.random.default_rng([rng.integers(1 << 30), hvd.rank()]).random() < 0.75:
        return getattr(hvd, name)(*arguments, **options)
    base = name.removesuffix("_")
    return hvd.synchronize(getattr(hvd, f"{base}_async{name[len(base) :]}")(*arguments, **options))


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def assert_reduced(actual, expected):
    """Between hosts, floats are combined in another order than the reference's."""
    if hvd.local_size() == hvd.size() or expected.dtype.kind != "f":
        return assert_same(actual, expected)
    error = 32 * float(np.finfo(expected.dtype).eps)
    np.testing.assert_allclose(actual, expected, rtol=error / 4, atol=error, strict=True)


def test_every_rank_and_every_run_gets_the_same_bits():
    rng = np.random.default_rng(hvd.rank())
    for dtype, length in itertools.product(["float16", "float32", "float64"], [5, 3000, 3_000_001]):
        mine = rng.normal(size=length).astype(dtype)
        digests = [hashlib.sha256(hvd.allreduce(mine)).digest() for _ in range(2)]
        assert len({digest for each in hvd.allgather_object(digests) for digest in each}) == 1


def test_many_chunks_of_strided_tensors():
    rng = np.random.default_rng(9)
    for dtype in ("float32", "int16"):
        groups = [[rng.integers(-99, 99, (rows, 1001)).astype(dtype) for _ in range(hvd.size())] for rows in (2100, 3)]
        mine = [relayout(inputs[hvd.rank()], rng) for inputs in groups]
        for result, inputs in zip(hvd.grouped_allreduce_(mine, op=hvd.Sum), groups, strict=True):
            assert_same(result, reference(inputs, hvd.Sum))
        assert_same(hvd.broadcast_(relayout(groups[0][hvd.rank()], rng), hvd.size() - 1), groups[0][-1])


def test_allreduce():
    rng = np.random.default_rng(1)
    for _ in range(200):
        mine, options, expected = draw_reduction(rng)
        before = mine.copy()
        assert_reduced(call(rng, "allreduce", mine, **options), expected)
        assert_same(mine, before)
        assert call(rng, "allreduce_", mine, **options) is mine
        assert_reduced(mine, expected)


def test_grouped_allreduce_of_mixed_types():
    rng = np.random.default_rng(2)
    for _ in range(30):
        groups = []
        for _ in range(rng.integers(0, 12)):
            shape, dtype = draw_shape(rng), DTYPES[rng.integers(len(DTYPES))]
            groups.append([draw_values(rng, shape, dtype) for _ in range(hvd.size())])
        op = [hvd.Sum, hvd.Product][rng.integers(2)]
        mine = [relayout(inputs[hvd.rank()], rng) for inputs in groups]
        for name in ("grouped_allreduce", "grouped_allreduce_"):
            for result, inputs in zip(call(rng, name, mine, op=op), groups, strict=True):
                assert_reduced(result, reference(inputs, op))


def test_reducescatter():
    rng = np.random.default_rng(3)
    for _ in range(120):
        mine, options, expected = draw_reduction(rng, least_dims=1)
        assert_reduced(call(rng, "reducescatter", mine, **options), np.array_split(expected, hvd.size())[hvd.rank()])


def test_broadcast():
    rng = np.random.default_rng(4)
    for _ in range(80):
        shape, dtype, root = draw_shape(rng), DTYPES[rng.integers(len(DTYPES))], rng.integers(hvd.size())
        inputs = [draw_values(rng, shape, dtype) for _ in range(hvd.size())]
        mine = relayout(inputs[hvd.rank()], rng)
        assert_same(call(rng, "broadcast", mine, root), inputs[root])
        assert_same(mine, inputs[hvd.rank()])
        call(rng, "broadcast_", mine, root)
        assert_same(mine, inputs[root])


def test_ragged_allgather():
    rng = np.random.default_rng(5)
    for _ in range(40):
        groups = []
        for _ in range(rng.integers(1, 4)):
            (rows, *rest), dtype = draw_shape(rng, 1), DTYPES[rng.integers(len(DTYPES))]
            groups.append([draw_values(rng, (rng.integers(rows + 1), *rest), dtype) for _ in range(hvd.size())])
        mine = [relayout(inputs[hvd.rank()], rng) for inputs in groups]
        assert_same(call(rng, "allgather", mine[0]), np.concatenate(groups[0]))
        for result, inputs in zip(call(rng, "grouped_allgather", mine), groups, strict=True):
            assert_same(result, np.concatenate(inputs))


def test_alltoall_with_splits():
    rng = np.random.default_rng(6)
    me, size = hvd.rank(), hvd.size()
    for _ in range(50):
        (rows, *rest), dtype = draw_shape(rng, 1), DTYPES[rng.integers(len(DTYPES))]
        splits = rng.integers(0, rows // 2 + 2, (size, size))
        parts = [[draw_values(rng, (count, *rest), dtype) for count in row] for row in splits]
        output, received = call(rng, "alltoall", relayout(np.concatenate(parts[me]), rng), splits[me])
        assert_same(output, np.concatenate([row[me] for row in parts]))
        assert_same(received, splits[:, me].astype(np.int32))


def test_named_requests_in_any_order():
    rng = np.random.default_rng(7)
    for _ in range(10):
        drawn = [draw_reduction(rng) for _ in range(25)]
        own = np.random.default_rng([rng.integers(1 << 30), hvd.rank()])
        handles, barrier_at = {}, own.integers(25)
        for position, index in enumerate(own.permutation(25)):
            mine, options, _ = drawn[index]
            handles[index] = hvd.allreduce_async(mine, name=f"t{index}", **options)
            if position == barrier_at:
                hvd.barrier()
        for index in own.permutation(25):
            assert_reduced(hvd.synchronize(handles[index]), drawn[index][2])


def test_joined_ranks_add_nothing():
    rng = np.random.default_rng(8)
    for _ in range(8):
        batches = rng.integers(0, 6, hvd.size())
        for step in range(batches.max()):
            shape, dtype = draw_shape(rng), DTYPES[rng.integers(len(DTYPES))]
            inputs = [draw_values(rng, shape, dtype) for _ in range(hvd.size())]
            op = draw_op(rng, dtype)
            present = [array for array, count in zip(inputs, batches, strict=True) if step < count]
            if op == hvd.Average:
                present = [a if step < n else np.zeros_like(a) for a, n in zip(inputs, batches, strict=True)]
            if step < batches[hvd.rank()]:
                assert_reduced(hvd.allreduce(inputs[hvd.rank()], op=op), reference(present, op))
        assert batches[hvd.join()] == batches.max()
