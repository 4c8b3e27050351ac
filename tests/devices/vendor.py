"""What a vendor's package brings: a type of device, `acme`, and a back end for it that is written in Python.

The device is torch's PrivateUse1. Its memory is really the host's, and each of its kernels is the CPU's. Like many an
accelerator it has no streams. Importing this changes torch for good, so only a process of its own may.
"""

import ctypes
import types

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from halay._transport.torch_group import connect_gloo

DEVICE, BACKEND = "acme", "acme-ccl"
_DLPACK_CPU, _DLPACK_PRIVATE = 1, 12
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

calls = []


class _Module(_DummyBackendModule):
    def get_device_properties(self, device):
        return types.SimpleNamespace(name="Acme One")


_setup_privateuseone_for_python_backend(DEVICE, _Module())


def _alias(tensor, device_type):
    """The same memory on another device, by changing the label of a DLPack capsule."""
    capsule = torch._C._to_dlpack(tensor.detach())
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    device = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor") + 8
    (ctypes.c_int32 * 2).from_address(device)[:] = device_type, 0
    return torch._C._from_dlpack(capsule)


def _on_host(values):
    return tree_map_only(torch.Tensor, lambda x: x if x.is_cpu else _alias(x, _DLPACK_CPU), values)


def _run_on_host(operator, *arguments, **options):
    """Results that are arguments, as those of in-place operators are, stay themselves."""
    given = {}

    def to_host(tensor):
        alias = _on_host(tensor)
        given[id(alias)] = tensor, alias
        return alias

    # A number that stands for a tensor comes as a number.
    kinds = [str(each.type) for each in operator._schema.arguments]
    arguments = [torch.as_tensor(x) if kind == "Tensor" else x for x, kind in zip(arguments, kinds, strict=False)]
    arguments, options = tree_map_only(torch.Tensor, to_host, (arguments, options))
    results = operator(*arguments, **options | ({"device": "cpu"} if "device" in options else {}))
    return tree_map_only(
        torch.Tensor, lambda x: given[id(x)][0] if id(x) in given else _alias(x, _DLPACK_PRIVATE), results
    )


def _copy(source, target, non_blocking=False):
    _on_host(target).copy_(_on_host(source))
    return target


_kernels, _fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_fallback.fallback(_run_on_host, "PrivateUse1")
_kernels.impl("_copy_from", _copy, "PrivateUse1")
for _name in _VIEWS:
    _view = getattr(torch.ops.aten, _name).default
    _kernels.impl(_name, lambda *arguments, view=_view: view.redispatch(_CPU_KERNEL, *arguments), "PrivateUse1")


class AcmeCcl(dist.ProcessGroup):
    """Gloo behind the methods that torch calls on such a group. It takes only tensors on the device."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = connect_gloo(store, rank, size, "127.0.0.1")._backend

    def _run(self, name, *arguments):
        calls.append(name)
        assert not any(torch.is_tensor(x) and x.is_cpu for x in torch.utils._pytree.tree_leaves(arguments))
        return getattr(self._gloo, name)(*_on_host(arguments))

    def allreduce(self, tensors, options):
        return self._run("allreduce", tensors, options)

    def broadcast(self, tensors, options):
        return self._run("broadcast", tensors, options)

    def allgather(self, targets, sources, options):
        return self._run("allgather", targets, sources, options)

    def reduce_scatter(self, targets, sources, options):
        return self._run("reduce_scatter", targets, sources, options)

    def all_to_all_single(self, *arguments):
        return self._run("alltoall_base", *arguments)

    def getBackendName(self):
        return BACKEND


dist.Backend.register_backend(BACKEND, AcmeCcl, devices=[DEVICE])
