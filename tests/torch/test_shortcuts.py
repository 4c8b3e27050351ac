"""What the native core must notice in a tensor that looks like one it has seen before."""

import re
from pathlib import Path

import pytest
import torch

import halay.torch as hvd
from halay._api.blocking import Blocking
from halay._api.reductions import Reductions
from halay._runtime.process_sets import engine_of
from halay.torch._plain import find_plain
from halay.torch._tensors import adapter

pytestmark = [pytest.mark.ranks(2), pytest.mark.transports("memory")]


def taken():
    return engine_of(hvd.global_process_set).controls.transport.shortcuts()


@pytest.mark.parametrize("has_exchange_api", [True, False])
def test_only_plain_tensors_take_the_shortcut(has_exchange_api):
    with pytest.MonkeyPatch.context() as patch:
        if not has_exchange_api:
            patch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)
        allreduce = Reductions(Blocking(adapter), __name__).allreduce
    real = torch.arange(4.0).reshape(2, 2)
    both = torch.complex(real, real + 1)
    frozen = torch.nn.Parameter(real, requires_grad=False)
    plain = [real, both, real[1], real.bfloat16(), frozen, real[1:].t(), torch.tensor(3.0)]
    odd = [real.t(), real[:, 1], both.conj(), torch._neg_view(real), torch._efficientzerotensor((2, 2)), real[:0]]
    odd += [real[0].expand(2, 2), torch.ones([1] * 9)]
    for tensor in [*plain, *odd, *plain]:
        before = taken()
        result = allreduce(tensor, op=hvd.Sum)
        assert taken() - before == any(tensor is each for each in plain)
        assert type(result) is torch.Tensor
        assert result.stride() == torch.empty(tensor.shape).stride()
        torch.testing.assert_close(result, tensor + tensor, rtol=0, atol=0)
    for tensor, message in [(real.to_sparse(), "dense"), (real.to("meta"), "meta")]:
        with pytest.raises(TypeError, match=message):
            allreduce(tensor, op=hvd.Sum)


def test_a_gradient_is_recorded_after_the_same_call_without_one():
    for call in (hvd.allreduce, hvd.allgather, hvd.alltoall, hvd.reducescatter, lambda x: hvd.broadcast(x, 0)):
        before = taken()
        assert call(torch.ones(2)).grad_fn is None
        assert taken() - before == 1
        assert call(torch.ones(2, requires_grad=True)).grad_fn is not None


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_a_trace_is_refused_after_the_same_call_outside_one():
    for call in (hvd.allreduce, hvd.allreduce_, hvd.allgather):
        call(torch.ones(2))
        with pytest.raises(RuntimeError, match="cannot record a collective"):
            torch.jit.trace(lambda x, call=call: call(x), torch.ones(2), check_trace=False)


def test_a_large_result_asks_for_huge_pages():
    if not Path("/sys/kernel/mm/transparent_hugepage").exists():
        pytest.skip("this kernel has no transparent huge pages")
    result = hvd.allgather(torch.ones(1 << 20))
    middle = result.data_ptr() + result.nbytes // 2
    mappings = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text())
    (flags,) = [flags for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16)]
    assert "hg" in flags.split()


def test_a_list_is_plain_only_if_every_tensor_is():
    real, both = torch.ones(2, 3), torch.ones(3, dtype=torch.complex64)
    for tensors in ([real, both], [real.view(3, 2), both], [real.int(), both], [real[0], real[1]]):
        assert find_plain(tensors) == ([t.data_ptr() for t in tensors], tuple((t.dtype, t.shape) for t in tensors))
    other = real.clone()
    for odd in (None, real[1], other.t(), torch._neg_view(other), other.to_sparse(), both.conj(), other[:0]):
        assert find_plain([real, odd]) is None
