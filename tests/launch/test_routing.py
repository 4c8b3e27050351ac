"""Which hosts a job gets and how they are reached, and what is made of Slurm's answers. Nobody is contacted."""

import pytest

from halay._cli.main import main
from halay._launch.environment import transplant
from halay._launch.job import LaunchError, Share
from halay._launch.readiness import script_of
from halay._launch.srun import parse_shares, srun_command
from tests.launch.test_options import job_for

SLURM = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_TASKS_PER_NODE": "2(x2)", "SLURM_NTASKS": "4"}
ONE_NODE = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n1", "SLURM_TASKS_PER_NODE": "1"}
STEP = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}


def route_of(flags, environment):
    job, _ = job_for(f"--dry-run {flags}", **environment)
    if job.route is None:
        return f"{len(job.placements)} here"
    words = [(each.way.name, each.user, each.name, each.port, len(each.ranks)) for each in job.route.destinations]
    return ", ".join(" ".join(str(word) for word in each if word) for each in words)


@pytest.mark.parametrize(
    ("flags", "environment", "route"),
    [
        ("-H a.test,me@b.test:2,localhost -p 23", {}, "SSH a.test 23 1, SSH me b.test 23 2, LOCAL localhost 1"),
        ("-np 2 -H localhost:2,a.test", {}, "2 here"),
        ("-H other@localhost", {}, "SSH other localhost 1"),
        ("", SLURM, "SRUN n1 2, SRUN n2 2"),
        ("-np 3", SLURM, "SRUN n1 2, SRUN n2 1"),
        ("-H N2.cluster.test:5,localhost", SLURM | {"SLURMD_NODENAME": "n1"}, "SRUN n2 5, SRUN n1 1"),
        ("-H localhost:3", SLURM, "3 here"),
        ("-np 2", SLURM | STEP, "2 here"),
        ("-np 3", SLURM | STEP | {"SLURM_PTY_PORT": "1"}, "SRUN n1 2, SRUN n2 1"),
        ("-np 4", ONE_NODE, "SRUN n1 4"),
        ("-np 4", ONE_NODE | {"SLURMD_NODENAME": "n1"}, "4 here"),
        ("", {"LSB_MCPU_HOSTS": "a.test 2 b.test 1"}, "SSH a.test 2, SSH b.test 1"),
    ],
)
def test_routes(flags, environment, route):
    assert route_of(flags, environment) == route


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-H n1,n3", "n3 is not in this Slurm allocation, which has n1, n2."),
        ("-np 5", "5 ranks, but the Slurm allocation has only 4 slots"),
    ],
)
def test_what_an_allocation_cannot_give(flags, message):
    with pytest.raises(LaunchError, match=message):
        route_of(flags, SLURM)


@pytest.mark.parametrize("dash", ["--", "\N{EN DASH}", "\N{EM DASH}"])
def test_a_dry_run_prints_the_places_and_starts_no_program(tmp_path, monkeypatch, capsys, dash):
    (tmp_path / "hosts").write_text("a.test slots=2\nb.test\n")
    monkeypatch.setattr("subprocess.Popen", None)
    assert main(["run", f"{dash}dry-run", f"{dash}hostfile", str(tmp_path / "hosts"), "python", "x.py"]) == 0
    assert capsys.readouterr() == ("0 a.test 0\n1 a.test 1\n2 b.test 0\n", "")


@pytest.mark.parametrize(("hosts", "name"), [("[::1]:2", "::1"), ("localhost:2,a.test", "localhost")])
def test_a_dry_run_names_this_machine_as_the_list_does(capsys, hosts, name):
    assert main(["run", "--dry-run", "-np", "2", "-H", hosts]) == 0
    assert capsys.readouterr().out == f"0 {name} 0\n1 {name} 1\n"


def test_the_shares_of_one_job_among_an_arrays():
    description = """JobId=7 ArrayJobId=7 ArrayTaskId=2
     Nodes=n[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:2(IDX:0,2),gpu:v100:1(IDX:3),bandwidth(CNT:5)
     Nodes=n3 CPU_IDs=0 Mem=0 GRES=gpu:a100:0(IDX:N/A)
   TresPerJob=gres:gpu:6
JobId=8 ArrayJobId=7 ArrayTaskId=1
     Nodes=n1 CPU_IDs=4 Mem=0 GRES=gpu:a100:1(IDX:1)
   TresPerNode=gres/gpu:a100:1
"""
    shares = parse_shares(description, "7")
    assert [share.resources for share in shares.values()] == ["gpu:3,bandwidth:5", "gpu:3,bandwidth:5", ""]
    assert {"--gpus=3", "--gres=bandwidth:5"} <= set(srun_command("n1", shares["n1"]))
    assert parse_shares(description, "8") == {"n1": Share("gpu:a100:1")}


def test_variables_that_stay_with_their_host():
    names = ["DISPLAY", "HOME", "CUDA_VISIBLE_DEVICES", "SLURM_STEP_ID", "SLURM_NTASKS", "PATH"]

    def kept(assigned=(), scheduled=False, other_user=False):
        given, own = dict.fromkeys(names, "given"), dict.fromkeys([*names, "FROM_BASHRC"], "own")
        result = transplant(given, own, assigned, scheduled=scheduled, other_user=other_user)
        return {name for name, value in result.items() if value == "own"}

    assert kept() == {"DISPLAY"}
    assert kept(other_user=True) == {"DISPLAY", "HOME"}
    assert kept(scheduled=True) == {"DISPLAY", "CUDA_VISIBLE_DEVICES", "SLURM_STEP_ID"}
    assert kept(["DISPLAY", "CUDA_VISIBLE_DEVICES"], scheduled=True) == {"SLURM_STEP_ID"}


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("python a.py b.py", "a.py"),
        ("/env/bin/python3.12 -uO -W ignore -Xdev a.py", "a.py"),
        ("bash -e run.sh", "run.sh"),
        ("python -m a b.py", None),
        ("python -uc a.py", None),
        ("python - a.py", None),
        ("sh -c a.sh", None),
        ("cat a.py", None),
    ],
)
def test_only_a_certain_script_is_required(command, script):
    assert script_of(command.split()) == script
