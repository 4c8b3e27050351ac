"""JAX's arrays reach a back end through DLPack."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import halay.jax as hvd
from halay._graphs import lending
from halay.jax import _compat, _device
from tests.devices.path import launches, needs_gpu, on_device_path, restarted
from tests.jax import test_collectives, test_faults, test_optimizer, test_order
from tests.jax.modes import eager, jit
from tests.launch import jobs


@on_device_path(2)
@pytest.mark.parametrize("mode", [eager, jit])
def test_what_holds_on_the_host(mode):
    with launches() as names:
        test_collectives.test_results_equal_numpys(mode)
        test_collectives.test_every_kind_of_leaf_travels(mode)
        test_faults.test_a_mismatch_names_the_leaf_and_the_job_goes_on(mode)
        test_order.test_calls_keep_program_order_and_unused_ones_are_made(mode)
        hvd.barrier()
    assert set(names) == {"allreduce", "broadcast", "allgather_into", "reducescatter", "alltoall"}


@on_device_path(2)
def test_control_flow_layouts_and_training():
    with launches() as names:
        test_collectives.test_control_flow()
        test_collectives.test_a_transposed_operand_keeps_its_layout_and_its_value()
        test_faults.test_compiled_calls_cannot_be_ragged(jit)
        test_optimizer.test_ranks_equal_one_process_on_the_joined_batch()
        hvd.barrier()
    assert names


@on_device_path(2)
def test_an_interrupt_passes_through_a_compiled_call(tmp_path):
    test_faults.test_an_interrupt_passes_through_a_compiled_call(tmp_path)


@on_device_path(2)
def test_an_eager_call_may_be_ragged():
    assert hvd.allgather(jnp.full((hvd.rank() * 2, 1), 7)).tolist() == [[7], [7]]
    rows, counts = hvd.alltoall(jnp.arange(3) + 10 * hvd.rank(), [1, 2])
    assert (rows.tolist(), counts.tolist()) == [([0, 10], [1, 1]), ([1, 2, 11, 12], [2, 2])][hvd.rank()]


@on_device_path(2)
def test_a_gpu_computation_keeps_its_buffers_on_the_gpu_unless_torch_lacks_nccl():
    def lowered():
        return jax.jit(lambda x: hvd.allreduce(x)).trace(1.0).lower(lowering_platforms=("cuda",)).as_text()

    with mock.patch.object(_device, "can_lend", lambda device_type: device_type == "cuda"):
        assert "@xla_buffer_python_gpu_callback" in lowered()
    with (
        # JAX emits its own callback only for a platform that is present.
        mock.patch.object(_compat, "emit_callback", lambda c, e, _, xs: _compat.emit_custom_call(c, e, "host", xs)),
        mock.patch.object(lending, "has_backend", return_value=False),
        mock.patch.object(lending, "_find_obstacle", lending._find_obstacle.__wrapped__),
        restarted() as notices,
    ):
        assert all("@host" in lowered() for _ in range(2))
    assert ["cuda tensors travel through host memory" in notice for notice in notices] == [True] * (hvd.rank() == 0)


@needs_gpu
def test_on_a_gpu():
    code = """
        import jax, jax.numpy as jnp, halay.jax as hvd
        hvd.init()
        for call in (hvd.allgather, jax.jit(lambda x: hvd.allgather(x * 1) * 1)):
            result = call(jnp.arange(1000.0))
            assert (result == jnp.arange(1000.0)).all()
        print(result.device.platform)
    """
    result = jobs.run("-np", "1", *jobs.python(code), env=jobs.clean_environment(XLA_PYTHON_CLIENT_PREALLOCATE="false"))
    assert result.returncode == 0 and b"host memory" not in result.stderr, result.stderr.decode()
    if b"gpu" not in result.stdout:
        pytest.skip("this JAX has no CUDA")
