"""The public names and their parameters, which are Horovod's, and the private API that they rest on."""

import importlib
import inspect
import subprocess
import sys

import pytest
import tensorflow as tf

import halay.tensorflow as hvd
import horovod.tensorflow
from halay.tensorflow import _compat

PARAMETERS = {
    "BroadcastGlobalVariablesHook": ["root_rank", "device"],
    "DistributedGradientTape": [
        "gradtape",
        "device_dense",
        "device_sparse",
        "compression",
        "sparse_as_dense",
        "op",
        "gradient_predivide_factor",
        "num_groups",
        "groups",
        "process_set",
        "scale_local_gradients",
    ],
    "DistributedOptimizer": [
        "optimizer",
        "name",
        "use_locking",
        "device_dense",
        "device_sparse",
        "compression",
        "sparse_as_dense",
        "backward_passes_per_step",
        "op",
        "gradient_predivide_factor",
        "average_aggregated_gradients",
        "num_groups",
        "groups",
        "process_set",
        "scale_local_gradients",
    ],
    "PartialDistributedGradientTape": [
        "gradtape",
        "device_dense",
        "device_sparse",
        "compression",
        "sparse_as_dense",
        "op",
        "gradient_predivide_factor",
        "num_groups",
        "groups",
        "process_set",
        "local_layers",
        "scale_local_gradients",
    ],
    "ProcessSet": ["ranks_or_comm"],
    "SyncBatchNormalization": ["fused", "kwargs"],
    "add_process_set": ["process_set"],
    "allgather": ["tensor", "name", "ignore_name_scope", "process_set"],
    "allgather_object": ["obj", "session", "name", "process_set"],
    "allreduce": [
        "tensor",
        "average",
        "device_dense",
        "device_sparse",
        "compression",
        "op",
        "prescale_factor",
        "postscale_factor",
        "name",
        "process_set",
        "ignore_name_scope",
    ],
    "alltoall": ["tensor", "splits", "name", "ignore_name_scope", "process_set"],
    "broadcast": ["tensor", "root_rank", "name", "ignore_name_scope", "process_set"],
    "broadcast_": ["variables", "root_rank", "name", "process_set"],
    "broadcast_global_variables": ["root_rank"],
    "broadcast_object": ["obj", "root_rank", "session", "name", "process_set"],
    "broadcast_object_fn": ["root_rank", "session", "name", "process_set"],
    "broadcast_variables": ["variables", "root_rank", "process_set", "inplace"],
    "grouped_allgather": ["tensors", "name", "ignore_name_scope", "process_set"],
    "grouped_allreduce": [
        "tensors",
        "average",
        "device_dense",
        "device_sparse",
        "compression",
        "op",
        "prescale_factor",
        "postscale_factor",
        "process_set",
        "ignore_name_scope",
        "name",
    ],
    "grouped_reducescatter": [
        "tensors",
        "device_dense",
        "compression",
        "op",
        "process_set",
        "prescale_factor",
        "postscale_factor",
    ],
    "init": ["comm", "process_sets"],
    "local_rank_op": ["name"],
    "local_size_op": ["name"],
    "process_set_included_op": ["process_set_id", "name"],
    "rank_op": ["name"],
    "reducescatter": [
        "tensor",
        "device_dense",
        "compression",
        "op",
        "name",
        "process_set",
        "ignore_name_scope",
        "prescale_factor",
        "postscale_factor",
    ],
    "remove_process_set": ["process_set"],
    "size_op": ["process_set_id", "name"],
    "start_timeline": ["file_path", "mark_cycles"],
}
OTHERS = [
    "Adasum",
    "Average",
    "Compression",
    "Max",
    "Min",
    "Product",
    "Sum",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "elastic",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "rocm_built",
    "shutdown",
    "size",
    "stop_timeline",
]
ADDED = {"MismatchError", "HorovodInternalError", "barrier"}


def test_the_surface_is_horovods():
    for name, parameters in PARAMETERS.items():
        assert list(inspect.signature(getattr(hvd, name)).parameters) == parameters, name
    for name in [*PARAMETERS, *OTHERS, *ADDED]:
        assert getattr(horovod.tensorflow, name) is getattr(hvd, name) or name == "elastic"
    assert {name for name in vars(hvd) if name[0] != "_"} - {"keras"} <= {*PARAMETERS, *OTHERS, *ADDED}


def test_the_elastic_surface_is_horovods():
    for name, parameters in {
        "ObjectState": ["bcast_object", "get_rank", "kwargs"],
        "TensorFlowKerasState": ["model", "optimizer", "backend", "kwargs"],
        "TensorFlowState": ["variables", "session", "kwargs"],
        "run": ["func"],
    }.items():
        member = getattr(importlib.import_module("horovod.tensorflow.elastic"), name)
        assert member is getattr(hvd.elastic, name) and list(inspect.signature(member).parameters) == parameters


def test_what_is_missing_says_so():
    with pytest.raises(ImportError, match="MXNet is retired"):
        importlib.import_module("horovod.mxnet")
    code = "import sys; sys.modules['tensorflow'] = None; import horovod.tensorflow"
    assert (
        "pip install tensorflow" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_the_import_needs_no_other_framework_and_leaves_tensorflow_configurable():
    code = """if True:
        import sys
        sys.modules.update(torch=None, jax=None)
        import tensorflow as tf, horovod.tensorflow as hvd
        hvd.init()
        tf.config.threading.set_inter_op_parallelism_threads(3)
        print(float(tf.function(hvd.allreduce, jit_compile=True)(tf.constant(2.0))))
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "2.0\n", result.stderr


def test_how_a_graph_is_told_apart():
    seen = []

    def look():
        graphs = _compat.enclosing_graphs()
        seen.append(([_compat.keeps_program_order(graph) for graph in graphs], _compat.is_compiling()))
        return tf.constant(True)

    tf.function(look)()
    tf.function(lambda: tf.function(look)(), jit_compile=True)()
    tf.compat.v1.wrap_function(look, [])
    with tf.Graph().as_default():
        tf.function(look)()
    assert seen == [([True], False), ([True, True], True), ([False], False), ([True, False], False)]


def test_only_unnamed_ops_keep_program_order():
    hvd.init()
    function = tf.function(lambda: [hvd.allreduce(1.0, name=name) for name in (None, "a", None)])
    first, named, last = (op for op in function.get_concrete_function().graph.get_operations() if "Halay" in op.type)
    hvd.shutdown()
    assert (named.control_inputs, last.control_inputs) == ([], [first])


def test_autograph_leaves_our_functions_alone():
    from tensorflow.python.autograph.impl.conversion import is_allowlisted

    assert is_allowlisted(hvd.allreduce) and not is_allowlisted(test_autograph_leaves_our_functions_alone)
