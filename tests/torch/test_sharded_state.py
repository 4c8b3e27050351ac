"""A sharded optimizer's state: saving, loading, copying, and elastic jobs."""

import copy
import functools
import gc
import pickle

import pytest
import torch
from torch import nn, optim

import halay.torch as hvd
from halay.torch._sharded import shelf
from halay.torch.elastic import TorchState
from horovod.common.exceptions import HostsUpdatedInterrupt
from tests.elastic.jobs import elastic_job
from tests.launch import jobs
from tests.torch.training import Run, compare, leaf, mlp, seeded

adam = functools.partial(optim.Adam, lr=0.02)


def trained(steps, is_sharded=True, seed=0):
    run = Run(seeded(mlp, seed), adam, hvd.global_process_set if is_sharded else None, {"shard": True})
    optimizer = run.optimizer()
    run.train(optimizer, range(steps))
    return run, optimizer


def assert_after_steps(state_dict, steps):
    expected = trained(steps, is_sharded=False)[1].state_dict()
    assert state_dict["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(state_dict["state"], expected["state"], rtol=1e-11, atol=1e-11)


@pytest.mark.ranks(3)
@pytest.mark.transports("memory", "gloo")
def test_one_rank_saves_while_the_others_do_something_else():
    run, optimizer = trained(0)
    for step, meanwhile in enumerate([hvd.barrier, lambda: None, lambda: hvd.allreduce(torch.ones(1))]):
        run.train(optimizer, [step])
        if hvd.rank() == step:
            assert_after_steps(optimizer.state_dict(), step + 1)
        meanwhile()
    del run
    is_first = hvd.rank() == 0
    if not is_first:
        del optimizer
        gc.collect()
    trained(1)
    hvd.shutdown()
    if is_first:
        assert_after_steps(optimizer.state_dict(), 3)


@pytest.mark.ranks(3)
def test_shares_are_freed_once_every_rank_has_dropped_the_optimizer():
    for _ in range(3):
        gc.collect()
        trained(1)
    assert len(shelf._shelves) == 1


@pytest.mark.ranks(3)
def test_shares_are_freed_after_one_of_their_ranks_was_replaced():
    trained(1)
    gc.collect()
    hvd.barrier()
    if hvd.rank() == 2:  # A newcomer knows of none.
        for each in list(shelf._shelves.values()):
            each.close()
    trained(1)
    assert len(shelf._shelves) == 1


def live_bytes():
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    storages = [each.untyped_storage() for each in tensors if each.layout is torch.strided]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


@pytest.mark.ranks(3)
def test_all_memory_beyond_weights_and_gradients_is_divided():
    kept = trained(1)  # This frees the shares of earlier tests.
    before, size = live_bytes(), 6 << 20
    weights = [nn.Parameter(torch.zeros(size // 8)) for _ in range(2)]
    optimizer = hvd.DistributedOptimizer(adam(weights), shard=True)
    for _ in range(2):
        optimizer.load_state_dict(optimizer.state_dict())
        sum(weights).sum().backward()
        optimizer.step()
    optimizer.state_dict()
    # Adam's two moments, and the buffer for reduced gradients.
    assert (live_bytes() - before) / size == pytest.approx(2 + 3 / hvd.size(), abs=0.01)
    del weights, optimizer
    assert (live_bytes() - before) / size == pytest.approx(2 / hvd.size(), abs=0.01)
    del kept


@pytest.mark.ranks(3)
def test_a_state_that_other_ranks_have_cleared_is_not_saved_in_part():
    weights = [leaf(0) for _ in range(hvd.size())]
    optimizer = hvd.DistributedOptimizer(adam(weights), shard=True)
    sum(weights).backward()
    optimizer.step()
    if hvd.rank():
        optimizer.state.clear()
    hvd.barrier()
    if hvd.rank() == 0:
        with pytest.raises(RuntimeError, match="Only some ranks have cleared"):
            optimizer.state_dict()
        optimizer.state.clear()
    hvd.barrier()
    assert optimizer.state_dict()["state"] == {}


@pytest.mark.ranks(3)
def test_state_moves_between_plain_sharded_copied_and_broadcast_optimizers():
    def script(run):
        optimizer = run.optimizer()
        run.train(optimizer, range(2))
        plain = adam(run.model.parameters())
        plain.load_state_dict(optimizer.state_dict())
        optimizer = run.optimizer()
        if run.ranks is None or hvd.rank() == 1:
            optimizer.load_state_dict(plain.state_dict())
        for root in (1, 2):
            if run.ranks is not None:
                hvd.broadcast_optimizer_state(optimizer, root)
            run.train(optimizer, range(2))
        for duplicate in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
            run.model, optimizer = duplicate((run.model, optimizer))
            run.train(optimizer, range(2))
        optimizer.state.clear()
        run.train(optimizer, range(2))
        run.train(run.wrap(optimizer, shard=False), range(1))

    assert compare(script, make_optimizer=adam, shard=True) == 1


@pytest.mark.ranks(3)
def test_what_would_use_a_part_for_the_whole_raises():
    run, optimizer = trained(1)
    with pytest.raises(RuntimeError, match=r"Read it from optimizer.state_dict\(\)"):
        optimizer.state[run.model[0].weight]
    with pytest.raises(RuntimeError, match="spread over the ranks"):
        pickle.dumps(optimizer.state)
    if hvd.rank() == 0:
        optimizer.load_state_dict(optimizer.state_dict())
    with pytest.raises(hvd.MismatchError, match="only rank 0 .* had the state replaced"):
        run.train(optimizer, [1])


ENDING = """
import torch, halay.torch as hvd, psutil
from tests.torch.test_sharded_state import assert_after_steps, trained
hvd.init()
pids = hvd.allgather_object(os.getpid())
def outlive(other):
    while psutil.pid_exists(pids[other]) and psutil.Process(pids[other]).status() != "zombie":
        time.sleep(0.01)
def main():
    _, optimizer = trained(2)
"""


def end_with(code):
    return jobs.run("-np", "3", *jobs.python(ENDING + code + "\nmain()"))


@pytest.mark.slow
def test_ranks_save_after_others_have_exited():
    result = end_with("""
    if rank < 2:
        outlive(2)
        if rank == 0:
            outlive(1)
        assert_after_steps(optimizer.state_dict(), 2)
        print("saved")
""")
    assert (result.returncode, result.stdout.count(b"saved")) == (0, 2), result.stderr


@pytest.mark.slow
def test_a_share_that_is_lost_is_an_error():
    result = end_with("""
    hvd.barrier()
    if rank == 2:
        os._exit(0)
    if rank == 0:
        outlive(2)
        optimizer.state_dict()
""")
    assert result.returncode and b"the share of rank 2" in result.stderr


@pytest.mark.ranks(3)
@pytest.mark.parametrize("event", ["failure", "failure within a step", "interrupt"])
def test_a_newcomer_replaces_a_rank_and_its_share(event):
    run, optimizer = trained(2)
    state = TorchState(run.model, optimizer)
    state.sync()
    run.train(optimizer, [2])
    if event == "failure within a step":
        optimizer.zero_grad()
        run.loss(3).backward()
    if event == "interrupt":
        state.on_hosts_updated()
        with pytest.raises(HostsUpdatedInterrupt):
            state.check_host_updates()
    else:
        state.commit()
        run.train(optimizer, [7, 8])
        state.restore()
    hvd.barrier()
    for each in list(shelf._shelves.values()):
        each.close()
    hvd.shutdown()
    hvd.init()
    newcomer = trained(0, seed=1)  # On all, as their numbers must stay in step for the tests that follow.
    if hvd.rank() == 2:
        run, optimizer = newcomer
        state = TorchState(run.model, optimizer)
    state.sync()
    if event == "failure within a step":
        optimizer.step()
    run.train(optimizer, range(3 + (event == "failure within a step"), 5))
    assert_after_steps(optimizer.state_dict(), 5)
    torch.testing.assert_close(run.model.state_dict(), trained(5, is_sharded=False)[0].model.state_dict())


ELASTIC = """
import torch, halay.torch as hvd
from tests.torch.test_sharded_state import assert_after_steps, trained
hvd.init()
run, optimizer = trained(0)

@hvd.elastic.run
def train(state):
    while state.step < 12:
        run.train(optimizer, [state.step])
        state.step += 1
        if (hvd.size(), hvd.rank(), state.step) == (4, 0, 4):
            os.kill(os.getpid(), signal.SIGKILL)
        if (hvd.size(), hvd.rank(), state.step) == (3, 1, 6):
            os.kill(os.getpid(), signal.SIGTERM)
        if state.step % 3 == 0:
            state.commit()

train(hvd.elastic.TorchState(run.model, optimizer, step=0))
assert_after_steps(optimizer.state_dict(), 12)
print("ended with", hvd.size())
"""


@pytest.mark.slow
def test_a_job_loses_one_worker_lets_one_go_and_resumes_at_another_size(tmp_path):
    command = ["--checkpoint-dir", tmp_path, *jobs.python(ELASTIC)]
    with elastic_job("-np", 4, "--min-np", 2, *command) as job:
        assert job.wait() == 0, job.output
    assert job.output.count("ended with 2") == 2
    command[-1] = command[-1].replace("12", "15")
    with elastic_job("-np", 3, *command) as job:
        assert job.wait() == 0, job.output
    assert "resuming from commit" in job.output and job.output.count("ended with 3") == 3
