"""A call that overwrites a tensor which autograd has saved makes backward() raise, as torch's own in-place ops do."""

import pytest
import torch

import halay.torch as hvd

pytestmark = pytest.mark.ranks(2)

ON_ALL = {
    "shortcut": hvd.allreduce_,
    "grouped": lambda x: hvd.grouped_allreduce_([x]),
    "strided": lambda x: hvd.allreduce_(x[::2]),
    "asynchronous": lambda x: hvd.synchronize(hvd.allreduce_async_(x)),
    "grouped and asynchronous": lambda x: hvd.synchronize(hvd.grouped_allreduce_async_([x])),
}
ON_RANK_1 = {
    "broadcast on the shortcut": lambda x: hvd.broadcast_(x, 0),
    "asynchronous broadcast": lambda x: hvd.synchronize(hvd.broadcast_async_(x, 0)),
    "parameters": lambda x: hvd.broadcast_parameters({"x": x.detach()}, 0),
    "recv": lambda x: hvd.recv(x, 0) if hvd.rank() else hvd.send(x, 1),
}
ON_NONE = {"out of place": hvd.allreduce, "a copy": lambda x: hvd.allreduce_(x.detach().clone())}


def test_backward_raises_wherever_a_saved_tensor_was_overwritten():
    for calls, ranks in ((ON_ALL, (0, 1)), (ON_RANK_1, (1,)), (ON_NONE, ())):
        for name, call in calls.items():
            weight = torch.full((4,), 4.0 ** hvd.rank(), requires_grad=True)
            root = weight.sqrt()  # Its gradient is computed from its result.
            loss = root.sum()
            call(root)
            try:
                loss.backward()
            except RuntimeError as error:
                assert hvd.rank() in ranks and "modified by an inplace operation" in str(error), name
            else:
                assert hvd.rank() not in ranks and weight.grad.tolist() == [0.5 / 2 ** hvd.rank()] * 4, name


def test_a_tensor_of_inference_mode_has_no_version_to_raise():
    with torch.inference_mode():
        x = torch.ones(2)
    for call in ON_ALL.values():
        call(x)
    assert x.tolist() == [1, 1]
