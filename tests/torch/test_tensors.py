"""Collectives on every kind of tensor."""

import functools
import gc

import pytest
import torch

import halay.torch as hvd
from tests.torch.training import assert_same, assert_values, random

pytestmark = pytest.mark.ranks(2)

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
COMBINE = {hvd.Sum: torch.add, hvd.Min: torch.minimum, hvd.Max: torch.maximum, hvd.Product: torch.mul}


def small_numbers(rank, dtype):
    """Exact in every dtype, as are their sums and products."""
    values = torch.randint(0, 4, (2, 5, 3), generator=torch.Generator().manual_seed(rank)).double()
    if dtype.is_complex:
        return torch.complex(*values)
    return values[0] > 1 if dtype is torch.bool else values[0] - int(dtype.is_signed)


@pytest.mark.ranks(2, 3)
def test_every_dtype_and_op():
    for dtype in [*FLOATS, *INTEGERS, *COMPLEX, torch.bool]:
        inputs = [small_numbers(rank, dtype) for rank in range(hvd.size())]
        mine, wide = inputs[hvd.rank()].to(dtype), inputs[0].dtype
        ops = [hvd.Sum, hvd.Product] if dtype.is_complex else list(COMBINE)
        expected = {op: functools.reduce(COMBINE[op], inputs) for op in ops}
        if dtype is not torch.bool:
            parts = torch.view_as_real(expected[hvd.Sum]) if dtype.is_complex else expected[hvd.Sum]
            expected[hvd.Average] = (
                torch.view_as_complex(parts / hvd.size()) if dtype.is_complex else parts / hvd.size()
            )
        for op, values in expected.items():
            values = values.to(dtype).to(wide)
            result = hvd.allreduce(mine, op=op)
            assert result.dtype is dtype
            assert_same(result.to(wide), values)
            assert_same(hvd.reducescatter(mine, op=op).to(wide), values.tensor_split(hvd.size())[hvd.rank()])
        assert_same(hvd.allgather(mine).to(wide), torch.cat(inputs))
        assert_same(hvd.broadcast(mine, 1).to(wide), inputs[1])


def test_ops_without_a_meaning_are_refused():
    with pytest.raises(ValueError, match="bool tensor cannot be averaged"):
        hvd.allreduce(torch.tensor([True]))
    with pytest.raises(ValueError, match="no order"):
        hvd.allreduce(torch.tensor([1j]), op=hvd.Max)


def test_float8_moves_but_is_not_reduced():
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        mine = torch.tensor([1.0, 2.0]).mul(hvd.rank() + 1).to(dtype)
        assert_values(hvd.allgather(mine).float(), [1, 2, 2, 4])
        assert_values(hvd.broadcast(mine, 1).float(), [2, 4])
        assert_values(hvd.alltoall(mine).float(), [[1, 2], [2, 4]][hvd.rank()])
        with pytest.raises(ValueError, match=r"float8.*cannot be reduced"):
            hvd.allreduce(mine)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_pattern_rounds_as_torch_does(dtype):
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    shuffled = patterns[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    for other in (patterns, patterns.roll(1), shuffled):
        mine = (patterns, other)[hvd.rank()]
        for op, combine in COMBINE.items():
            assert_same(hvd.allreduce(mine, op=op), combine(patterns, other))
        assert_same(hvd.allreduce(mine), ((patterns.float() + other.float()) / 2).to(dtype))


def test_float16_average_neither_overflows_nor_flushes():
    values = torch.tensor([40000, 2**-24], dtype=torch.float16)
    assert_same(hvd.allreduce(values), values)


def test_flushing_denormals_on_one_rank_changes_no_bit():
    for count in (4, 5000, 1 << 20):
        bits = torch.full((count,), 3, dtype=torch.int32)
        torch.set_flush_denormal(hvd.rank() == 1)
        try:
            result = hvd.allreduce(bits.view(torch.float32), op=hvd.Sum)
            assert (torch.tensor([1e-40]).mul(1).view(torch.int32) == 0).item() == (hvd.rank() == 1)
        finally:
            torch.set_flush_denormal(False)
        assert_same(result.view(torch.int32), 2 * bits)


def test_empty_and_0d_keep_their_shapes():
    for shape in [(), (0,), (0, 3), (4, 0)]:
        mine = torch.full(shape, hvd.rank() + 1.0)
        assert_same(hvd.allreduce(mine), torch.full(shape, 1.5))
        assert_same(hvd.broadcast(mine, 1), torch.full(shape, 2.0))
    assert hvd.allgather(torch.zeros(4, 0)).shape == (8, 0)
    assert hvd.reducescatter(torch.zeros(0, 3)).shape == (0, 3)
    assert_values(hvd.allgather(torch.ones(hvd.rank(), 2)), [[1, 1]])
    with pytest.raises(ValueError, match="0-d"):
        hvd.reducescatter(torch.tensor(1.0))


def test_broadcast_into_a_slice_leaves_the_gaps():
    x = torch.zeros(6, dtype=torch.int64) if hvd.rank() else torch.arange(6)
    hvd.broadcast_(x[::2], 0)
    assert x.tolist() == ([0, 0, 2, 0, 4, 0] if hvd.rank() else [0, 1, 2, 3, 4, 5])


LAYOUTS = {
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    "gaps": lambda x: x.repeat_interleave(2, 1)[:, 1::2],
    "offset": lambda x: torch.cat([x, x])[len(x) :],
    "conj": lambda x: x.conj_physical().conj(),
    "neg": lambda x: torch._neg_view(-x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_elements_pair_by_index_whatever_one_rank_s_layout(layout):
    for width in (2, 3000):
        a, b = (random(4, 3, 5, width, seed=seed, dtype=torch.complex64) for seed in (0, 1))

        def mine(a=a, b=b):
            return LAYOUTS[layout](b.clone()) if hvd.rank() else a.clone()

        assert_same(hvd.allreduce(mine(), op=hvd.Sum), a + b)
        assert_same(hvd.allgather(mine()), torch.cat([a, b]))
        assert_same(hvd.broadcast(mine(), 1), b)
        assert_same(hvd.reducescatter(mine(), op=hvd.Sum), (a + b).chunk(2)[hvd.rank()])
        assert_same(hvd.alltoall(mine()), torch.cat([x.chunk(2)[hvd.rank()] for x in (a, b)]))
        summed, polled, received = mine(), mine(), mine()
        assert hvd.allreduce_(summed, op=hvd.Sum) is summed
        handle = hvd.allreduce_async_(polled, op=hvd.Sum)
        while not hvd.poll(handle):
            pass
        hvd.broadcast_(received, 0)
        assert_same([summed, polled, received], [a + b, a + b, a])


def test_an_expanded_tensor_is_read_but_not_reduced_in_place():
    mine = torch.tensor([1.0, 2.0]).mul(hvd.rank() + 1).expand(3, 2)
    assert_values(hvd.allreduce(mine, op=hvd.Sum), [[3, 6]] * 3)
    assert_values(hvd.allgather(mine), [[1, 2]] * 3 + [[2, 4]] * 3)
    with pytest.raises(ValueError, match="share memory"):
        hvd.allreduce_(mine)


@pytest.mark.parametrize("count", [8, 1 << 19])
def test_shared_memory_in_a_group_is_counted_once(count):
    values = torch.arange(count, dtype=torch.float64)
    for views in (lambda x: [x, x], lambda x: [x[2:], x[:-2]], lambda x: [x[::2], x, x[1::2]]):
        mine = values * (hvd.rank() + 1)
        hvd.grouped_allreduce_(views(mine), op=hvd.Sum)
        assert_same(mine, 3 * values)


@pytest.mark.slow
def test_over_2_gib():
    mine = torch.empty(2**31 + 5, dtype=torch.uint8).fill_(hvd.rank() + 1)
    mine[-1] = 10 * (hvd.rank() + 1)
    hvd.allreduce_(mine, op=hvd.Sum)
    assert (mine[:-1].min(), mine[:-1].max(), mine[-1]) == (3, 3, 30)


def test_different_shapes_raise_on_every_rank():
    with pytest.raises(hvd.MismatchError, match=r'"x".*\(2, 3\).*\(3, 2\)'):
        hvd.allreduce(torch.ones([(2, 3), (3, 2)][hvd.rank()]), name="x")
    assert_values(hvd.allreduce(torch.ones(2), name="x", op=hvd.Sum), [2, 2])


def test_a_joined_rank_counts_as_zero():
    if hvd.rank() == 0:
        assert hvd.allreduce(torch.tensor(4.0)) == 2
    assert hvd.join() == 0


UNUSABLE = {
    "Expected a torch.Tensor": lambda: [1.0, 2.0],
    "Expected a dense tensor": lambda: torch.ones(2).to_sparse(),
    "meta device": lambda: torch.ones(2, device="meta"),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
}


@pytest.mark.parametrize("cause", UNUSABLE)
def test_bad_input_on_one_rank_raises_on_all(cause):
    mine = UNUSABLE[cause]() if hvd.rank() else torch.ones(2)
    for call in (
        *(hvd.allreduce, hvd.allreduce_, hvd.allgather, hvd.alltoall, hvd.reducescatter),
        lambda x: hvd.broadcast_(x, 0),
        lambda x: hvd.synchronize(hvd.allreduce_async(x)),
        lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16),
        lambda x: hvd.grouped_allreduce([torch.ones(1), x]),
    ):
        with pytest.raises(TypeError if hvd.rank() else hvd.MismatchError, match=cause):
            call(mine)
        assert hvd.allreduce(torch.tensor(1), op=hvd.Sum) == 2


def test_inference_mode():
    with torch.inference_mode():
        mine = torch.full((2,), hvd.rank() + 1j)
        assert_values(hvd.allreduce(mine), [0.5 + 1j] * 2)
        assert_values(hvd.synchronize(hvd.allgather_async(mine)), [1j, 1j, 1 + 1j, 1 + 1j])
        handle = hvd.allreduce_async_(mine.conj(), op=hvd.Sum)
    hvd.synchronize(handle)
    assert_values(mine, [1 + 2j] * 2)
    assert_values(hvd.allreduce_(mine, op=hvd.Sum), [2 + 4j] * 2)


def test_the_default_device_is_not_used():
    mine = torch.full((2,), hvd.rank() + 1j).conj()
    with torch.device("meta"):
        result = hvd.allreduce(mine)
    assert_values(result, [0.5 - 1j] * 2)


def test_an_async_call_keeps_the_memory_of_replaced_data():
    count = 10_000_000  # Large enough that freeing it unmaps it.
    mine = torch.full((count,), hvd.rank() + 1.0)
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(mine, op=hvd.Sum)
        mine.data = torch.zeros(1)
        gc.collect(0)
    hvd.barrier()
    if hvd.rank() == 1:
        handle = hvd.allreduce_async(mine, op=hvd.Sum)
    assert hvd.synchronize(handle).eq(3).sum() == count


@pytest.mark.ranks(2, 3)
def test_sparse_allreduce():
    inputs = [random(5, 3, seed=rank).relu() * (rank != 1) for rank in range(hvd.size())]
    for sparse_dim in (1, 2):
        mine = inputs[hvd.rank()].to_sparse(sparse_dim)
        total = hvd.sparse_allreduce_async(mine, "total", hvd.Sum)
        mean = hvd.sparse_allreduce_async(mine, "mean", hvd.Average)
        assert total().sparse_dim() == sparse_dim
        torch.testing.assert_close(total().to_dense(), sum(inputs))
        torch.testing.assert_close(hvd.synchronize(mean).to_dense(), sum(inputs) / hvd.size())


def test_sparse_allreduce_checks_its_arguments():
    with pytest.raises(hvd.MismatchError, match=r"\(3,\).*\(4,\)"):
        hvd.sparse_allreduce_async(torch.ones(3 + hvd.rank()).to_sparse(), None, hvd.Sum)()
    with pytest.raises(ValueError, match="summed or averaged"):
        hvd.sparse_allreduce_async(torch.ones(3).to_sparse(), None, hvd.Max)
    with pytest.raises(TypeError, match="sparse COO"):
        hvd.sparse_allreduce_async(torch.ones(3), None, hvd.Sum)
