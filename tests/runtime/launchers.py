"""Runs script.py under other launchers, on the hosts of tests/rig, and checks what its ranks found."""

import json
import sys
from collections import Counter

import pytest

from tests.launch.jobs import clean_environment, run
from tests.runtime import script


def scenario(*words):
    return [sys.executable, script.__file__, *words]


def environment(**extra):
    return clean_environment(OMP_NUM_THREADS="1", **extra)


def launch(rig, *command, host=None, cwd=None, **variables):
    result = run(*command, launcher=rig.prefix(host), env=environment(**variables), cwd=cwd)
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    print(result.stdout, result.stderr)
    return result


def without_mpi4py(folder):
    """The variables with which it does not import."""
    (folder / "mpi4py.py").write_text("raise ModuleNotFoundError(\"No module named 'mpi4py'\")")
    return {"PYTHONPATH": str(folder)}


def check(output, hosts, stages=("all",), mpi=False):
    """`hosts` has the number of the host of each of the launcher's processes, as in "1122"."""
    found = [json.loads(line.partition("found ")[2]) for line in output.splitlines() if "found {" in line]
    everyone = list(range(len(hosts)))
    assert sorted((each["stage"], each["process"]) for each in found) == [
        (stage, process) for stage in sorted(stages) for process in everyone
    ]
    for each in found:
        process = each["process"]
        members = everyone[process % 2 :: 2][::-1] if each["stage"] == "halves" else everyone
        assert each["members"] == members
        assert each["host"] == f"node{hosts[process]}.test"
        assert each["place"] == _place([hosts[member] for member in members], members.index(process))
        assert each["total"] == [sum(range(len(members) + 1))]
        assert each["weights"] == pytest.approx(script.train(), rel=1e-12)
        assert each["mpi"] == mpi


def check_success(result, hosts, stages=("all",), mpi=False):
    assert result.returncode == 0
    check(result.stdout, hosts, stages, mpi)


def _place(hosts, rank):
    counts, local_rank = Counter(hosts), hosts[:rank].count(hosts[rank])
    across = [host for host, count in counts.items() if count > local_rank]
    return [rank, len(hosts), local_rank, counts[hosts[rank]], across.index(hosts[rank]), len(across)]


TOUR = ("all", "halves", "again")
