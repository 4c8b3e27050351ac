"""TensorFlow's tensors reach a back end through DLPack."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import torch

import halay.tensorflow as hvd
from halay._graphs import lending
from halay._graphs.dlpack import Header
from halay.tensorflow import _device
from tests.devices.path import ENVIRONMENT, launches, on_device_path, restarted
from tests.launch import jobs
from tests.pool import ROOT
from tests.tensorflow import test_collectives, test_gradients, test_order, test_training
from tests.tensorflow.modes import assert_same, run

MODES = ["eager", "function", "session"]


@on_device_path(2)
@pytest.mark.parametrize("mode", MODES)
def test_what_holds_on_the_host(mode):
    with launches() as names:
        test_collectives.test_rows_may_differ(mode)
        test_collectives.test_a_mismatch_raises_what_horovod_raises_and_the_job_goes_on(mode)
        test_collectives.test_join(mode)
        test_gradients.test_every_gradient(mode)
    assert set(names) == {"allreduce", "broadcast", "allgather_into", "reducescatter", "alltoall"}
    assert not _device._loans


@on_device_path(2)
def test_dtypes_and_training():
    with launches() as names:
        test_collectives.test_every_dtype("function")
        test_collectives.test_an_input_that_is_used_again_is_not_overwritten()
        test_training.test_a_tape_loop(tf.function)
    assert names


@on_device_path(2)
@pytest.mark.parametrize("mode", MODES)
def test_int32_stays_on_the_host_beside_lent_tensors(mode):
    arrays = [np.array([hvd.rank() + 1], dtype) for dtype in (np.int32, np.float32, np.int32, np.float32)]
    with launches() as names:
        results = run(mode, lambda *xs: hvd.grouped_allreduce(xs, op=hvd.Sum), *arrays)
    assert_same(results, [np.array([3], array.dtype) for array in arrays])
    assert names == ["allreduce"]


@on_device_path(2)
def test_named_ops_may_come_in_any_order():
    results = run("function", test_order.named_in_opposite_orders, np.array(hvd.rank(), np.float32))
    assert np.array(results).tolist() == [1 + 2 * index for index in range(test_order.COUNT)]


@pytest.mark.slow
def test_no_order_deadlocks_on_one_thread():
    code = "from tests.tensorflow.test_order import *; hvd.init(); check_all_orders(); print('done')"
    environment = jobs.clean_environment(TF_NUM_INTEROP_THREADS="1", TF_NUM_INTRAOP_THREADS="1", **ENVIRONMENT)
    result = jobs.run("-np", "2", *jobs.python(code), env=environment, cwd=ROOT)
    assert result.stdout.count(b"done") == 2, result.stderr.decode()


@on_device_path(2)
def test_without_the_back_end_the_host_serves_and_that_is_said_once():
    with (
        mock.patch.object(lending, "has_backend", return_value=False),
        mock.patch.object(lending, "_find_obstacle", lending._find_obstacle.__wrapped__),
        restarted() as notices,
        launches() as names,
    ):
        for mode in MODES:
            assert run(mode, hvd.allreduce, np.array(hvd.rank(), np.float32)) == 0.5
    assert not names
    assert ["Install a build of PyTorch" in notice for notice in notices] == [True] * (hvd.rank() == 0)


@on_device_path(2)
def test_xla_beside_a_gpu_is_refused_unless_it_runs_on_the_cpu():
    with mock.patch("tensorflow.config.get_visible_devices", return_value=["a GPU"]):
        with pytest.raises(NotImplementedError, match="Move it out of the function"):
            run("xla", hvd.allreduce, np.ones(1, np.float32))
        with tf.device("/cpu:0"):
            assert run("xla", hvd.allreduce, np.array(hvd.rank(), np.float32)) == 0.5


def test_a_capsule_s_header_holds_its_memory_and_device():
    tensor = tf.range(4.0)
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    header = Header.of(capsule)
    found = header.data, header.device_type, header.device_id
    lent = torch.from_dlpack(capsule)
    assert found == (lent.data_ptr(), *lent.__dlpack_device__())


@pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="there is no GPU")
def test_on_gpus_that_tensorflow_numbers_its_own_way():
    code = """
        import tensorflow as tf, halay.tensorflow as hvd
        hvd.init()
        gpus = tf.config.list_physical_devices("GPU")
        tf.config.set_visible_devices(gpus[-1 - rank], "GPU")
        tf.config.experimental.set_memory_growth(gpus[-1 - rank], True)
        for call in (hvd.allreduce, tf.function(hvd.allreduce)):
            result = call(tf.ones(1000) * rank)
            assert "GPU" in result.backing_device and (result.numpy() == (hvd.size() - 1) / 2).all()
    """
    result = jobs.run("-np", str(min(2, len(tf.config.list_physical_devices("GPU")))), *jobs.python(code))
    assert result.returncode == 0 and b"host memory" not in result.stderr, result.stderr.decode()
