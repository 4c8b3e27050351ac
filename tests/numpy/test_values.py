"""Particular values and kinds of array."""

import warnings

import numpy as np
import pytest

import halay.numpy as hvd

pytestmark = [pytest.mark.ranks(2), pytest.mark.transports]


def test_a_float16_average_neither_overflows_nor_flushes():
    values = np.array([40000, 2**-24], np.float16)
    assert hvd.allreduce(values).tolist() == values.tolist()


def test_an_integer_average_is_exact_and_rounds_toward_zero():
    assert hvd.allreduce(np.array([127, -128, hvd.rank(), -hvd.rank()], np.int8)).tolist() == [127, -128, 0, 0]
    assert hvd.allreduce(np.array([2**63 - 1])).tolist() == [2**63 - 1]


def test_scaled_integers_are_cut_off_and_do_not_wrap():
    values = np.array([5, -5, 100], np.int8)
    assert hvd.allreduce(values, op=hvd.Sum, prescale_factor=0.5).tolist() == [4, -4, 100]
    assert hvd.allreduce(values, op=hvd.Sum, postscale_factor=0.75).tolist() == [7, -7, 127]
    assert hvd.allreduce(values + hvd.rank(), op=hvd.Max, postscale_factor=0.5).tolist() == [3, -2, 50]


def test_a_nan_on_either_rank_wins_a_min_or_max():
    values = np.zeros(2)
    values[hvd.rank()] = np.nan
    assert np.isnan([hvd.allreduce(values, op=hvd.Min), hvd.allreduce(values, op=hvd.Max)]).all()


def test_numbers_lists_and_foreign_byte_orders():
    assert hvd.allreduce(hvd.rank() + 0.5).shape == ()
    assert hvd.allgather([hvd.rank()]).tolist() == [0, 1]
    values = np.arange(3, dtype=">f4" if hvd.rank() else "<f4")
    assert hvd.allreduce_(values, op=hvd.Sum) is values
    assert values.tolist() == [0, 2, 4]
    handle = hvd.allreduce_async_(values, op=hvd.Sum)
    while not hvd.poll(handle):
        pass
    assert values.tolist() == [0, 4, 8]


@pytest.mark.parametrize("dtype", ["U3", "datetime64[s]", "i1,f8,S2"])
def test_any_plain_dtype_moves_but_is_not_reduced(dtype):
    rows = np.arange(6).astype(dtype)
    assert np.array_equal(hvd.allgather(rows[hvd.rank() :: 2]), np.concatenate([rows[::2], rows[1::2]]))
    with pytest.raises(ValueError, match="cannot be reduced"):
        hvd.allreduce(rows)


def test_a_broadcast_into_a_view_leaves_the_rest():
    values = np.arange(6) * (hvd.rank() == 0)
    hvd.broadcast_(values[::2], 0)
    assert values.tolist() == ([0, 0, 2, 0, 4, 0] if hvd.rank() else [0, 1, 2, 3, 4, 5])


def test_memory_that_is_twice_in_a_group_is_reduced_once():
    values = np.ones(1_000_000)
    hvd.grouped_allreduce_([values[:600_000], values, values[::-3], values], op=hvd.Sum)
    assert (values == 2).all()


@pytest.mark.slow
@pytest.mark.transports("memory")
def test_an_array_over_2_gib():
    values = np.zeros(2**31 + 77, np.uint8)
    values[[0, 2**31, -1]] = hvd.rank() + 1
    hvd.allreduce_(values, op=hvd.Sum)
    assert (values[[0, 2**31, -1]].tolist(), np.count_nonzero(values)) == ([3, 3, 3], 3)


@pytest.mark.slow
@pytest.mark.transports("gloo", "mpi")
def test_over_2_gib_between_hosts():
    values = np.zeros(2**31 + 77, np.uint8)
    values[[0, 2**31, -1]] = hvd.rank() + 1
    hvd.allreduce_(values, op=hvd.Sum)
    assert (values[[0, 2**31, -1]].tolist(), np.count_nonzero(values)) == ([3, 3, 3], 3)
    mine = values[: len(values) * hvd.rank()]
    assert np.flatnonzero(hvd.allgather(mine)).tolist() == [0, 2**31, 2**31 + 76]
    rows = mine.reshape(-1, 5)  # The counts that come back are int32.
    assert np.count_nonzero(hvd.alltoall(rows, [len(rows), 0])[0]) == 3 * (hvd.rank() == 0)


def test_compression_rounds_and_restores_the_dtype():
    result = hvd.allreduce(np.array([0.1]), compression=hvd.Compression.fp16)
    assert (result.dtype, result[0]) == (np.float64, float(np.float16(0.1)))


def test_objects():
    assert hvd.broadcast_object((lambda x: x + 1) if hvd.rank() else None, root_rank=1)(1) == 2
    assert hvd.allgather_object(b"x" * (hvd.rank() * 3_000_000)) == [b"", b"x" * 3_000_000]


def test_bad_arguments():
    for options, error, text in [
        ({"op": hvd.Sum, "average": True}, ValueError, "only one"),
        ({"op": "sum"}, ValueError, "op must be"),
        ({"name": b"x"}, TypeError, "name must be a string"),
        ({"name": 3}, TypeError, "name must be a string"),
        ({"prescale_factor": np.nan}, ValueError, "finite"),
        ({"process_set": [0, 1]}, TypeError, "must be a ProcessSet"),
    ]:
        with pytest.raises(error, match=text):
            hvd.allreduce(np.ones(1), **options)
    with pytest.raises(ValueError, match="no order"):
        hvd.allreduce(np.ones(1, complex), op=hvd.Max)
    with pytest.raises(TypeError, match="mask"):
        hvd.allreduce(np.ma.ones(1))
    with pytest.raises(ValueError, match="not a handle"):
        hvd.synchronize(7)
    with warnings.catch_warnings(action="ignore"):
        assert hvd.allreduce(np.ones(1), False, "größe") == 2
