"""The collective, against the paper's formula."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest

import halay.numpy as hvd
from halay._request import Kind, Signature, TensorSpec
from halay._transport.adasum import arithmetic, collective
from halay._transport.rehearsal import Rehearsal
from tests.adasum.paper import adasum, expected, values


def close(result, reference, tolerance=1e-6):
    assert result.shape == reference.shape
    np.testing.assert_allclose(result, reference, rtol=0, atol=tolerance * np.abs(reference).max(initial=0))


def everyone():
    return range(hvd.size())


def check_a_group():
    """Tensors inside one share, across several, and larger than a batch, a call and a block."""
    shapes = [(), (1,), (7, 3), (0, 2), (2,), (1500,), (3,), (40, 5), (9,)]
    forms = [(shape, dtype) for shape in shapes for dtype in (np.float32, np.float64, np.float16)]
    with (
        mock.patch.multiple(collective, _BATCH_BYTES=2000, _CALL_BYTES=1000),
        mock.patch.object(arithmetic, "_BLOCK", 64),
    ):
        results = hvd.grouped_allreduce([values(hvd.rank(), *form) for form in forms], op=hvd.Adasum)
    for result, (shape, dtype) in zip(results, forms, strict=True):
        assert result.dtype == dtype
        close(result, expected(everyone(), shape, dtype), max(np.finfo(dtype).eps * 4, 1e-13))
    assert len(set(hvd.allgather_object(b"".join(result.tobytes() for result in results)))) == 1


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.transports
def test_each_tensor_of_a_group_is_combined_by_itself():
    check_a_group()


@pytest.mark.ranks(4)
def test_neighbours_are_paired_first():
    check_a_group()


@pytest.mark.slow
@pytest.mark.ranks(7, 8)
def test_deeper_trees():
    check_a_group()


@pytest.mark.ranks(3)
def test_orthogonal_tensors_add_up_and_equal_ones_stay():
    assert hvd.allreduce(np.eye(3)[hvd.rank()] * (hvd.rank() + 1), op=hvd.Adasum).tolist() == [1, 2, 3]
    assert hvd.allreduce(values(0), op=hvd.Adasum).tolist() == values(0).tolist()


@pytest.mark.ranks(3)
@pytest.mark.transports("memory", "gloo")
def test_in_place_strided_asynchronous_and_scaled():
    reference = expected(everyone(), (6, 4))
    room = np.zeros((4, 12), np.float32)
    view = room[::-1, ::2].T
    view[...] = values(hvd.rank(), (6, 4))
    copy = view.copy()
    calls = {"a": lambda: hvd.allreduce_async_(view, name="a", op=hvd.Adasum)}
    calls["b"] = lambda: hvd.allreduce_async(copy, name="b", op=hvd.Adasum, prescale_factor=3, postscale_factor=-0.5)
    calls["c"] = lambda: hvd.allreduce_async(np.ones(2), name="c", op=hvd.Sum)
    handles = {name: calls[name]() for name in np.roll(list(calls), hvd.rank())}
    close(hvd.synchronize(handles["b"]), reference * -1.5)
    assert hvd.synchronize(handles["c"]).tolist() == [3, 3]
    assert hvd.synchronize(handles["a"]) is view
    close(view, reference)
    assert not room[:, 1::2].any()
    close(hvd.allreduce_(copy, op=hvd.Adasum), reference)


@pytest.mark.ranks(2)
def test_extreme_values():
    def both(*tensors):
        return hvd.allreduce(tensors[hvd.rank()], op=hvd.Adasum)

    assert both(np.zeros(3), np.zeros(3)).tolist() == [0, 0, 0]
    assert both(np.zeros(3), np.arange(3.0)).tolist() == [0, 1, 2]
    assert both(np.full(2, 1e-100), np.full(2, 1e-100)).tolist() == [2e-100] * 2  # Too short to have a direction.
    large = np.full(1000, 60000, np.float16)
    assert both(large, large).tolist() == large.tolist()
    tiny, huge = np.float32([1e-30, 2e-30]), np.float32([1e30, 1e30])
    close(both(tiny, huge), adasum([tiny, huge]))
    good, bad = hvd.grouped_allreduce([np.ones(3), np.array([1.0, np.inf if hvd.rank() else 1])], op=hvd.Adasum)
    assert good.tolist() == [1, 1, 1]
    assert not np.isfinite(bad).all()


@pytest.mark.ranks(3)
@pytest.mark.transports("memory", "gloo")
def test_process_sets_and_join():
    ends = hvd.add_process_set([0, 2])
    if ends.included():
        close(hvd.allreduce(values(hvd.rank()), op=hvd.Adasum, process_set=ends), expected([0, 2]))
    if hvd.rank() != 0:
        close(hvd.allreduce(values(hvd.rank()), op=hvd.Adasum), expected([1, 2]))
    hvd.join()


@pytest.mark.ranks(4)
def test_extra_memory_is_twice_the_tensor():
    tensor = np.ones(4_000_000, np.float32)
    tracemalloc.start()
    hvd.allreduce_(tensor, op=hvd.Adasum)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.2 * tensor.nbytes
    assert (tensor == 1).all()


@pytest.mark.ranks(2)
def test_what_has_no_meaning_is_refused():
    for dtype in (np.int32, bool, np.complex64):
        with pytest.raises(ValueError, match="real floating-point"):
            hvd.allreduce(np.ones(2, dtype), op=hvd.Adasum)
    with pytest.raises(ValueError, match="reducescatter cannot"):
        hvd.reducescatter(np.ones(2), op=hvd.Adasum)
    with pytest.raises(hvd.MismatchError, match="Adasum"):
        hvd.allreduce(np.ones(2), op=hvd.Adasum if hvd.rank() else hvd.Sum)


def test_a_newcomer_to_an_elastic_job_gets_its_own_values():
    source, target = values(0), np.zeros((5, 3), np.float32)
    layouts = Signature(Kind.ALLREDUCE, (TensorSpec("float32", 4, (5, 3)),), hvd.Adasum, 2.0).layouts
    rehearsal = Rehearsal(3)
    collective.Adasum(rehearsal, 2, 3, False).allreduce(rehearsal, layouts, [source.ctypes.data], [target.ctypes.data])
    rehearsal.close()
    assert target.tolist() == (2 * source).tolist()
