"""The public names and parameters are those of Horovod 0.28.1, with a few additions."""

import importlib
import inspect
import subprocess
import sys

import pytest

import halay.torch
import horovod.torch

VALUES = """
    Adasum Average Max Min Product Sum elastic global_process_set Compression HorovodInternalError
"""
WITHOUT_PARAMETERS = """
    ccl_built cross_rank cross_size cuda_built ddl_built gloo_built gloo_enabled is_initialized local_rank
    local_size mpi_built mpi_enabled mpi_threads_supported nccl_built rank rocm_built shutdown size
    stop_timeline
"""
PARAMETERS = dict.fromkeys(WITHOUT_PARAMETERS.split(), "") | {
    "DistributedOptimizer": "optimizer named_parameters compression backward_passes_per_step op "
    "gradient_predivide_factor num_groups groups sparse_as_dense process_set",
    "ProcessSet": "ranks_or_comm",
    "SyncBatchNorm": "num_features eps momentum affine track_running_stats",
    "add_process_set": "process_set",
    "allgather": "tensor name process_set",
    "allgather_async": "tensor name process_set",
    "allgather_object": "obj name",
    "allreduce": "tensor average name compression op prescale_factor postscale_factor process_set",
    "allreduce_": "tensor average name op prescale_factor postscale_factor process_set",
    "allreduce_async": "tensor average name op prescale_factor postscale_factor process_set",
    "allreduce_async_": "tensor average name op prescale_factor postscale_factor process_set",
    "alltoall": "tensor splits name process_set",
    "alltoall_async": "tensor splits name process_set",
    "barrier": "process_set",
    "broadcast": "tensor root_rank name process_set",
    "broadcast_": "tensor root_rank name process_set",
    "broadcast_async": "tensor root_rank name process_set",
    "broadcast_async_": "tensor root_rank name process_set",
    "broadcast_object": "obj root_rank name process_set",
    "broadcast_optimizer_state": "optimizer root_rank model",
    "broadcast_parameters": "params root_rank",
    "grouped_allgather": "tensors name process_set",
    "grouped_allgather_async": "tensors name process_set",
    "grouped_allreduce": "tensors average name compression op prescale_factor postscale_factor process_set",
    "grouped_allreduce_": "tensors average name op prescale_factor postscale_factor process_set",
    "grouped_allreduce_async": "tensors average name op prescale_factor postscale_factor process_set",
    "grouped_allreduce_async_": "tensors average name op prescale_factor postscale_factor process_set",
    "grouped_reducescatter": "tensors name compression op process_set prescale_factor postscale_factor",
    "grouped_reducescatter_async": "tensors name op process_set prescale_factor postscale_factor",
    "init": "comm process_sets",
    "join": "device",
    "poll": "handle",
    "reducescatter": "tensor name compression op process_set prescale_factor postscale_factor",
    "reducescatter_async": "tensor name op process_set prescale_factor postscale_factor",
    "remove_process_set": "process_set",
    "sparse_allreduce_async": "tensor name op process_set",
    "start_timeline": "file_path mark_cycles",
    "synchronize": "handle",
}
ADDED_NAMES = {"MismatchError", "is_homogeneous"}
ADDED_PARAMETERS = {"allgather_object": ["process_set"], "DistributedOptimizer": ["shard"]}
ADDED_CALLS = {
    name + form: parameters
    for form in ("", "_async")
    for name, parameters in {
        "gather": "tensor root_rank name process_set",
        "scatter": "tensor root_rank splits name process_set",
        "reduce": "tensor root_rank op name process_set",
        "send": "tensor dst tag process_set",
        "recv": "tensor src tag process_set",
    }.items()
}
PARAMETERS |= ADDED_CALLS
NAMES = {*VALUES.split(), *PARAMETERS, *ADDED_NAMES}


def test_names():
    assert {name for name in vars(halay.torch) if name[0] != "_"} == NAMES


def test_parameters():
    actual = {name: list(inspect.signature(getattr(halay.torch, name)).parameters) for name in PARAMETERS}
    assert actual == {name: text.split() + ADDED_PARAMETERS.get(name, []) for name, text in PARAMETERS.items()}


def test_both_import_names_give_the_same_objects():
    # Importing horovod.torch.elastic puts that module, which forwards to Halay's, in its place.
    for name in NAMES - {"elastic"}:
        assert getattr(horovod.torch, name) is getattr(halay.torch, name)


@pytest.mark.parametrize("module", ["elastic", "elastic.state", "elastic.sampler"])
def test_both_import_names_give_the_same_elastic_objects(module):
    ours, theirs = (importlib.import_module(f"{package}.torch.{module}") for package in ("halay", "horovod"))
    assert all(getattr(theirs, name) is getattr(ours, name) for name in ours.__all__)


@pytest.mark.parametrize("package", ["halay", "horovod"])
def test_without_torch_the_import_says_what_to_install(package):
    script = f"import sys; sys.modules['torch'] = None; import {package}.torch"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.stderr.endswith("ModuleNotFoundError: halay.torch needs PyTorch. Run `pip install torch`.\n")
