"""Calls that frameworks make: from an optimizer, from torch.distributed, from graphs and under --auto."""

import importlib.util
import sys
import textwrap

import numpy as np
import pytest

from tests.launch.jobs import run
from tests.timing.traces import Timeline, profile_rows

pytestmark = pytest.mark.slow


def profile(folder, code, *flags):
    (folder / "train.py").write_text(textwrap.dedent(code))
    result = run(
        "-np", "2", "--profile", "--timeline-filename", "t.json", *flags, sys.executable, "train.py", cwd=folder
    )
    print(result.stderr.decode())
    assert result.returncode == 0
    return result.stderr.decode(), Timeline(folder / "t.json")


def test_an_optimizers_gradients_are_named(tmp_path):
    pytest.importorskip("torch")
    code = """
    import torch, halay.torch as hvd
    hvd.init()
    model = torch.nn.Sequential(torch.nn.Linear(8, 1024), torch.nn.Linear(1024, 512))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model.named_parameters())
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.ones(2, 8)).sum().backward()
        optimizer.step()
    """
    summary, timeline = profile(tmp_path, code)
    rows = [line.split()[1:5] for line in summary.splitlines() if ".weight" in line]
    assert rows == [["1.weight", "4", "8.0", "MiB"], ["0.weight", "4", "128.0", "KiB"]]
    assert timeline.calls["rank 1"][-1].args["tensors"] == 4


def test_ddp_waits_for_the_rank_that_sleeps(tmp_path):
    pytest.importorskip("torch")
    code = """
    import time, torch, torch.distributed as dist
    dist.init_process_group("halay")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    for _ in range(5):
        time.sleep(0.4 * dist.get_rank())
        model(torch.ones(2, 8)).sum().backward()
    dist.all_reduce(torch.ones(3), group=dist.new_group([0, 1]))
    (dist.recv if dist.get_rank() else dist.send)(torch.ones(3), 1 - dist.get_rank())
    dist.destroy_process_group()
    """
    summary, timeline = profile(tmp_path, code)
    assert "The slowest is rank 1 " in summary
    assert profile_rows(summary)[0][2] > 1.0
    *_, in_group, message = timeline.calls["rank 1"]
    assert (in_group.name, in_group.args["set"], message.name) == ("all_reduce", "group 1 (ranks 0, 1)", "recv")


def test_the_imports_of_a_plain_script_are_not_computing(tmp_path):
    pytest.importorskip("torch")
    code = """
    import time
    open("log", "w").close()
    time.sleep(3)
    import torch
    model = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    for _ in range(5):
        model(torch.randn(512, 512)).mean().backward()
        optimizer.step()
    """
    summary, timeline = profile(tmp_path, code, "--auto")
    rows = profile_rows(summary)
    assert sorted(rows) == [0, 1]
    assert all(computing > 0 and outside > 3 for computing, _, _, outside in rows.values())
    assert any(call.args["kind"] == "allreduce" and call.end for call in timeline.calls["rank 1"])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("framework", [name for name in ("tensorflow", "jax") if importlib.util.find_spec(name)])
def test_ops_of_graphs(tmp_path, framework):
    library, hvd = importlib.import_module(framework), importlib.import_module(f"halay.{framework}")
    compiled = (library.jit if framework == "jax" else library.function)(lambda x: hvd.allreduce(x, op=hvd.Sum))
    hvd.start_timeline(tmp_path / "t.json")
    assert np.asarray(compiled(np.ones(5, "float32"))).tolist() == [2] * 5
    hvd.stop_timeline()
    for calls in Timeline(tmp_path / "t.json").calls.values() if hvd.rank() == 0 else ():
        (op,) = (each for each in calls if each.args["kind"] == "allreduce")
        assert (op.args["bytes"], len(op.phases)) == (20, 2)
