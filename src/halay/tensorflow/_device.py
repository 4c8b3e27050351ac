"""Keeps an op's tensors on their GPU, by lending them to torch through DLPack.

Halay's ops have CPU kernels only. So a Python op on the GPU lends the tensors, a ticket takes their places in the
collective, and a second Python op fetches the results. TensorFlow shows its stream to nobody, so both wait for the GPU.
"""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from halay._api.devices import BACKENDS, say_staged
from halay._graphs.frames import Frame
from halay._graphs.lending import can_lend

if TYPE_CHECKING:
    from halay._graphs.dlpack import Loan

# TensorFlow keeps int32 in host memory anyway.
_DTYPES = frozenset(
    {
        *(tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.complex128, tf.bool),
        *(tf.int8, tf.int16, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64),
    }
)
_DLPACK_CUDA = 2
_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9

_tickets = itertools.count(1)
# By ticket: the loan, and TensorFlow's name for the device of each of its tensors.
_loans: dict[int, tuple["Loan", dict[int, str]]] = {}


def choose_lent(tensors: Sequence[Any]) -> tuple[int, ...]:
    """The positions of the tensors to lend."""
    device_type = _device_type()
    if device_type is None:
        return ()
    lent = [position for position, x in enumerate(tensors) if x.dtype.base_dtype in _DTYPES]
    if device_type != "cpu" and tf.executing_eagerly():
        lent = [position for position in lent if "GPU" in tensors[position].backing_device]
    elif device_type == "cuda" and lent and _may_see_other_gpus():
        say_staged("cuda", "a session sees several GPUs. Choose this rank's with tf.config.set_visible_devices.")
        return ()
    return tuple(lent) if lent and can_lend(device_type) else ()


def lend(positions: Sequence[int], *tensors: Any) -> Any:
    """Returns the ticket. Exporting a tensor waits until its GPU has computed it."""
    from halay._graphs.dlpack import Header, Loan

    capsules, devices = {}, {}
    for position, tensor in zip(positions, tensors, strict=True):
        capsules[position], devices[position] = tf.experimental.dlpack.to_dlpack(tensor), tensor.backing_device
        header = Header.of(capsules[position])
        if header.device_type == _DLPACK_CUDA:
            header.device_id = _cuda_ordinal(tensor.backing_device)
    ticket = next(_tickets)
    _loans[ticket] = Loan(capsules), devices
    with tf.device("/cpu:0"):
        return tf.constant(ticket, tf.int64)


def redeem(frame: Frame, position: int) -> tuple[int, Frame]:
    """In the kernel: the ticket at that position, and the frame with the lent tensors in their places."""
    from halay._graphs.dlpack import LentFrame

    address = frame.sources[position]
    assert isinstance(address, int)
    ticket = ctypes.c_int64.from_address(address).value
    return ticket, LentFrame(frame, _loans[ticket][0])


def cancel(ticket: int) -> None:
    _loans.pop(ticket, None)


def collect(ticket: Any, *_after: Any) -> list[Any]:
    """The results are copied, since torch would reuse its memory while TensorFlow's stream still reads it."""
    from halay._graphs.dlpack import Header

    loan, devices = _loans.pop(int(ticket))
    loan.wait()
    results, last_copies = [], {}
    for position, device in devices.items():
        capsule = loan.export(position)
        Header.of(capsule).device_id = tf.DeviceSpec.from_string(device).device_index
        with tf.device(device):
            results.append(tf.raw_ops.Snapshot(input=tf.experimental.dlpack.from_dlpack(capsule)))
        last_copies[device] = results[-1]
    for copy in last_copies.values():
        tf.experimental.dlpack.to_dlpack(copy)  # Only to wait for the GPU.
    return results


def _device_type() -> str | None:
    if _is_machine_with_gpus() and tf.config.get_visible_devices("GPU"):
        return "cuda" if tf.test.is_built_with_cuda() else "gpu"
    return "cpu" if "cpu" in BACKENDS else None


@functools.cache
def _is_machine_with_gpus() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


def _may_see_other_gpus() -> bool:
    """Python ops use the eager runtime, which aborts the process if a session has numbered the GPUs otherwise."""
    return not tf.compat.v1.executing_eagerly_outside_functions() and len(tf.config.get_visible_devices("GPU")) > 1


@functools.cache
def _cuda_ordinal(device: str) -> int:
    """TensorFlow exports its own number for a GPU, such as 0 for the only visible one. The driver knows CUDA's."""
    from halay._graphs.dlpack import Header

    with tf.device(device):
        capsule = tf.experimental.dlpack.to_dlpack(tf.raw_ops.Snapshot(input=tf.zeros(1)))
    ordinal, pointer = ctypes.c_int(), ctypes.c_uint64(Header.of(capsule).data)
    driver = ctypes.CDLL("libcuda.so.1")
    if code := driver.cuPointerGetAttribute(ctypes.byref(ordinal), _CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer):
        raise RuntimeError(
            f"The CUDA driver cannot tell which GPU {device} is (error {code}). "
            "To go through host memory instead, set HALAY_DEVICE_BACKENDS=cuda:host."
        )
    return ordinal.value
