"""A device gives the values that host memory gives. NumPy's arrays stay in host memory, so they are the reference."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch

import halay.numpy as host
import halay.torch as hvd
from halay._transport.devices import carriers
from tests.devices.path import launches, on_device_path, on_every_device, own_device, restarted
from tests.torch import test_autograd, test_broadcast_state, test_sync_batch_norm, test_tensors, training
from tests.torch.training import assert_same, assert_values, random

pytestmark = on_device_path(2)

OPS = (hvd.Average, hvd.Sum, hvd.Min, hvd.Max, hvd.Product)
FACTORS = ((1, 1), (0.3, 1), (1, -2.5), (7, 1e-3))
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def all_pairings(values, dtype):
    """This rank's part of every combination of the values over the ranks."""
    return np.array(list(itertools.product(values, repeat=hvd.size())), dtype)[:, hvd.rank()].copy()


def compare_reductions(array, device, ops=OPS, factors=FACTORS, tolerance=0):
    tensor = torch.from_numpy(array.copy()).to(device)
    for op, (pre, post), name in itertools.product(ops, factors, ("allreduce", "reducescatter")):
        options = {"op": op, "prescale_factor": pre, "postscale_factor": post}
        torch.testing.assert_close(
            getattr(hvd, name)(tensor, **options).cpu(),
            torch.from_numpy(getattr(host, name)(array, **options)),
            **{"rtol": tolerance, "atol": tolerance, "equal_nan": True},
            msg=lambda text, call=f"{name} of {array.dtype}, {options}": f"{call}: {text}",
        )
    assert tensor.cpu().numpy().tobytes() == array.tobytes()


@on_device_path(1, 3)
@on_every_device
def test_integers_wrap_saturate_and_round_as_on_the_host(kind):
    for dtype in INTEGERS:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [least, least + 1, most, most - 1, most // 2 + 1, most // 3, 0, 1, 7, -7 if least else 2]
        compare_reductions(all_pairings(values, dtype), own_device(kind))
    compare_reductions(all_pairings([False, True], bool), own_device(kind), OPS[1:], FACTORS[:1])


@on_device_path(3)
@on_every_device
def test_floats_treat_nan_and_infinity_as_on_the_host(kind):
    values = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5, -2.25, 3.0]
    for dtype, tolerance in (("float16", 2e-2), ("float32", 1e-6), ("float64", 1e-14)):
        compare_reductions(all_pairings(values, dtype), own_device(kind), tolerance=tolerance)
        compare_reductions(all_pairings(values, dtype), own_device(kind), factors=FACTORS[:1])
    for dtype, tolerance in (("complex64", 1e-6), ("complex128", 1e-14)):
        array = all_pairings([1 + 2j, -0.5j, 3, 0], dtype)
        compare_reductions(array, own_device(kind), (hvd.Average, hvd.Sum, hvd.Product), tolerance=tolerance)


@on_device_path(2, 3)
@on_every_device
def test_a_float16_average_does_not_overflow(kind):
    values = torch.tensor([65504, -40000, 1, 2**-10], dtype=torch.float16, device=own_device(kind))
    assert_same(hvd.allreduce(values), values)
    torch.testing.assert_close(hvd.allreduce(values, op=hvd.Sum, postscale_factor=1 / hvd.size()), values)


@on_device_path(1, 3)
@on_every_device
@pytest.mark.parametrize("backend", ["gloo", "host"])
def test_ragged_and_empty_rows(kind, backend):
    device, rank, size = own_device(kind), hvd.rank(), hvd.size()
    with restarted(HALAY_DEVICE_BACKENDS=f"cpu:{backend}" + ",cuda:host" * (backend == "host")):
        for rows, width, dtype in itertools.product((0, 1, 4), (0, 3), ("int16", "bool", "complex128")):
            array = (np.arange(rows * rank * width) % 5 + rank).astype(dtype).reshape(rows * rank, width)
            assert_same(hvd.allgather(torch.from_numpy(array).to(device)).cpu(), torch.tensor(host.allgather(array)))
            array = (np.arange(rows * width) % 5 + rank).astype(dtype).reshape(rows, width)
            tensor = torch.from_numpy(array).to(device)
            for call, options in (("reducescatter", {"op": hvd.Sum}), ("broadcast", {"root_rank": size - 1})):
                expected = torch.tensor(getattr(host, call)(array, **options))
                assert_same(getattr(hvd, call)(tensor, **options).cpu(), expected)
            splits = [(rank + peer) % 3 * (rows // 3) for peer in range(size)]
            found, expected = hvd.alltoall(tensor, splits), host.alltoall(array, splits)
            assert_same([x.cpu() for x in found], list(map(torch.tensor, expected)))


@on_every_device
def test_a_joined_rank_adds_the_identity(kind):
    """It has made no call before, so it also connects while it is joined."""
    device = own_device(kind)
    if hvd.rank() == 0:
        for dtype, op in itertools.product([*INTEGERS, "float16", "bfloat16", "complex64", "bool"], OPS[1:]):
            if dtype != "complex64" or op not in (hvd.Min, hvd.Max):
                mine = torch.tensor([0, 3, -3]).to(getattr(torch, dtype))
                assert_same([x.cpu() for x in hvd.grouped_allreduce([mine.to(device)] * 2, op=op)], [mine] * 2)
        assert hvd.allreduce(torch.tensor(4.0, device=device)) == 2
        assert hvd.allreduce(torch.tensor(4.0, device=device), op=hvd.Product, prescale_factor=3) == 12
    assert hvd.join(device.index or 0) == 0


def test_a_rank_that_joins_with_a_call_in_flight_gives_data_to_that_one_only():
    early = hvd.allreduce_async(torch.tensor([2.0]), name="early", op=hvd.Product) if hvd.rank() else None
    if hvd.rank() == 0:
        handles = [hvd.allreduce_async(torch.tensor([5.0]), name=name, op=hvd.Product) for name in ("early", "late")]
        assert [handle().item() for handle in handles] == [10, 5]
    hvd.join()
    assert early is None or early() == 10


def test_many_tensors_take_one_launch_for_each_dtype_up_to_a_size():
    def tensors(rank):
        return [random(1 + n % 7, 3, seed=2 * n + rank).to([torch.float32, torch.float64][n % 2]) for n in range(200)]

    expected = [a + b for a, b in zip(tensors(0), tensors(1), strict=True)]
    with launches() as names:
        assert_same(hvd.grouped_allreduce_(tensors(hvd.rank()), op=hvd.Sum), expected)
        mine = tensors(hvd.rank())
        hvd.broadcast_parameters(mine, 1)
    assert_same(mine, tensors(1))
    assert names == ["allreduce", "allreduce", "broadcast"]
    with mock.patch.object(carriers, "FUSED_BYTES", 4000), launches() as names:
        assert_same(hvd.grouped_allreduce(tensors(hvd.rank()), op=hvd.Sum), expected)
    assert len(names) == 5


def test_a_broadcast_of_unaligned_and_strided_tensors():
    def tensors(rank):
        odd, wide = torch.full((3,), rank, dtype=torch.int8), random(2, 3, seed=rank, dtype=torch.complex128)
        return [odd, wide.t(), torch.zeros(0), wide[:1].clone(), torch.tensor([1.0, 2, 3]).add(rank)[::5]]

    mine = tensors(hvd.rank())
    hvd.broadcast_parameters(mine, 1)
    assert_same(mine, tensors(1))


def test_an_in_place_call_does_not_spoil_a_saved_tensor():
    weight = torch.ones(2, requires_grad=True)
    loss = weight.square().sum()
    hvd.broadcast_(weight, 0)
    loss.backward()
    assert_values(weight.grad, [2, 2])


def test_autocast_changes_nothing():
    halves = [torch.full((2,), hvd.rank(), dtype=torch.float16) for _ in range(2)]
    with torch.autocast("cpu", torch.bfloat16):
        results = hvd.grouped_allreduce(halves)
    assert_same(results, [torch.full((2,), 0.5, dtype=torch.float16)] * 2)


HOST_TESTS = [
    *((test_tensors.test_elements_pair_by_index_whatever_one_rank_s_layout, layout) for layout in test_tensors.LAYOUTS),
    (test_tensors.test_every_dtype_and_op,),
    (test_tensors.test_float8_moves_but_is_not_reduced,),
    (test_tensors.test_empty_and_0d_keep_their_shapes,),
    (test_tensors.test_broadcast_into_a_slice_leaves_the_gaps,),
    (test_tensors.test_an_expanded_tensor_is_read_but_not_reduced_in_place,),
    (test_tensors.test_shared_memory_in_a_group_is_counted_once, 8),
    (test_tensors.test_different_shapes_raise_on_every_rank,),
    (test_tensors.test_bad_input_on_one_rank_raises_on_all, "meta device"),
    (test_tensors.test_inference_mode,),
    (test_tensors.test_the_default_device_is_not_used,),
    (test_tensors.test_an_async_call_keeps_the_memory_of_replaced_data,),
    (test_tensors.test_sparse_allreduce,),
    (test_autograd.test_first_and_second_derivatives,),
    (test_autograd.test_compression_rounds_the_value_and_the_gradient, "fp16", torch.float16),
    (test_autograd.test_a_gradient_that_torch_knows_to_be_zero,),
    (test_broadcast_state.test_broadcast_parameters, "state_dict"),
    (test_broadcast_state.test_sparse_state_and_a_tensor_as_learning_rate,),
    (test_sync_batch_norm.test_equal_unequal_and_empty_batches,),
    (test_sync_batch_norm.test_a_joined_rank_adds_no_rows,),
    (training.compare,),
]


@pytest.mark.parametrize("case", HOST_TESTS, ids=lambda case: "-".join([case[0].__name__, *map(str, case[1:])]))
def test_what_holds_on_the_host(case):
    test, *arguments = case
    with launches() as names:
        test(*arguments)
    assert names
