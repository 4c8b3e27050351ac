import os
import shlex
import socket

import pytest

from halay._config import Placement, read_bucket_limit
from halay._launch.command_line import parse
from halay._launch.config_file import add_config_file
from halay._launch.environment import thread_limits
from halay._launch.hosts import Host, parse_hosts
from halay._launch.job import LaunchError
from halay._launch.options import make_job


def job_for(line, **environment):
    return make_job(*parse(shlex.split(line)), environment)


def with_config(tmp_path, text, line=""):
    (tmp_path / "c.yaml").write_text(text)
    choices, command = parse([*line.split(), "-np", "1", "--config-file", str(tmp_path / "c.yaml"), "x"])
    choices, about_file = add_config_file(choices)
    job, notices = make_job(choices, command, {})
    return job, about_file + notices


def test_host_list_forms():
    assert parse_hosts("a.test,b.test,") == [Host("a.test", 1), Host("b.test", 1)]
    assert parse_hosts("me@a.test:2, [::1]:2") == [Host("a.test", 2, "me"), Host("::1", 2)]


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ("-np 3", 3),
        ("-H localhost:3", 3),
        ("-np 2 -H localhost:3", 2),
        (f"-H localhost,127.0.0.1:2,[::1],{socket.gethostname()}:2,", 6),
    ],
)
def test_local_entries_make_one_host(flags, size):
    job, _ = job_for(f"{flags} x")
    assert job.placements == [Placement(rank, size, rank, size, 0, 1) for rank in range(size)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-np 3 -H localhost:2 x", "3 ranks, but the host list has only 2 slots"),
        ("-H localhost:0 x", "'localhost:0' in the host list"),
        ("-H localhost:two x", "'localhost:two' in the host list"),
        ("-H 'a.test;b' x", "'a.test;b' in the host list"),
        ("-H , x", "the host list is empty"),
        ("-np 2 --output-filename '' x", "--output-filename takes a path"),
        ("-np 2", "no command"),
        ("-np 2 --jsrun x", "--jsrun: Halay does not start ranks through IBM's jsrun. Remove"),
        ("-np 2 --gloo --mpi x", "exclude each other"),
        ('-np 2 --mpi --mpi-args "\'" x', "--mpi-args takes arguments"),
        ("-H a.test --hostfile f x", "both a host list"),
        ("-H a.test -p 70000 x", "-p takes a port"),
        ("-H a.test -i /no/such/key x", "cannot read the SSH identity file /no/such/key"),
        ("python x.py -np 2", "Put -np before the command"),
        ("-np 2 HOROVOD_START_TIMEOUT=soon x", "HOROVOD_START_TIMEOUT is 'soon'"),
    ],
)
def test_bad_jobs_are_refused(line, message):
    with pytest.raises(LaunchError, match=message):
        job_for(line)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("ENABLE_XLA_OPS", None),
        ("GPU_OPERATIONS", "for building Horovod"),
        ("BATCH_D2D_MEMCOPIES", "decides by itself"),
        ("ELASTIC_TIMEOUTS", "no such setting"),
        ("GLOO_TIMEOUT", "no such setting"),
    ],
)
def test_a_variable_with_no_flag_gets_its_own_reason(name, reason):
    _, notices = job_for("-np 1 x", **{f"HOROVOD_{name}": "1"})
    assert [reason in text for text in notices] == [True] * bool(reason)


def test_marks_without_a_timeline_get_a_notice():
    assert job_for("-np 2 --timeline-mark-cycles x")[1] == [
        "ignoring --timeline-mark-cycles: there is no --timeline-filename."
    ]


def test_what_has_no_effect_gets_one_line_for_each_reason():
    line = (
        "-np 2 --gloo -p 22 --tcp --mpi-args=-v --network-interface eth0 --cycle-time-ms 1 --no-timeline-mark-cycles x"
    )
    variables = ["CACHE_CAPACITY", "AUTOTUNE", "TIMELINE", "TYPO", "RANK", "START_TIMEOUT", "DYNAMIC_PROCESS_SETS"]
    _, notices = job_for(line, **{f"HOROVOD_{name}": "1" for name in variables})
    assert [text.partition(":")[0] for text in notices] == [
        "ignoring --mpi-args",
        "ignoring --cycle-time-ms, HOROVOD_CACHE_CAPACITY",
        "ignoring HOROVOD_TYPO",
    ]


def test_network_flags_become_the_ranks_variables():
    line = "-np 1 --gloo --network-interface eth0,ib0 --gloo-timeout-seconds 90 x"
    job, notices = job_for(line, HOROVOD_CONTROLLER="mpi", HOROVOD_GLOO_IFACE="lo")
    names = ("HOROVOD_GLOO_IFACE", "HOROVOD_GLOO_TIMEOUT_SECONDS", "HOROVOD_CONTROLLER")
    assert ([job.environment[name] for name in names], notices) == (["eth0,ib0", "90", "gloo"], [])
    assert job_for("-np 1 --tcp x")[0].environment["NCCL_IB_DISABLE"] == "1"
    assert "--mpi" in job_for("-np 1 x", HOROVOD_CPU_OPERATIONS="MPI")[1][0]


def test_repeated_interfaces_add_up():
    job, _ = job_for("-np 1 --network-interface eth0 --network-interfaces ib0,ib1 --network-interface=eth1 x")
    assert job.environment["HOROVOD_GLOO_IFACE"] == "eth0,ib0,ib1,eth1"


def test_tuning_flags_reach_the_buckets():
    job, notices = job_for("-np 1 --fusion-threshold-mb 2 --autotune --autotune-log-file log.csv x")
    assert (read_bucket_limit(job.environment), notices) == (2 << 20, [])
    assert job.environment["HOROVOD_AUTOTUNE_LOG"] == os.path.abspath("log.csv")
    with pytest.raises(LaunchError, match="HOROVOD_FUSION_THRESHOLD is '2M'"):
        job_for("-np 1 x", HOROVOD_FUSION_THRESHOLD="2M")


def test_flags_overrule_variables():
    job, notices = job_for(
        "-np 1 --start-timeout 9 --stall-check --stall-check-warning-time-seconds 0.5 SEED=a=b x Y=1",
        HOROVOD_STALL_CHECK_DISABLE="1",
        PYTHONUNBUFFERED="",
    )
    assert (job.command, notices) == (["x", "Y=1"], [])
    assert {name: value for name, value in job.environment.items() if not name.startswith("TORCHELASTIC_")} == {
        "HOROVOD_START_TIMEOUT": "9",
        "HOROVOD_STALL_CHECK_DISABLE": "0",
        "HOROVOD_STALL_CHECK_TIME_SECONDS": "0.5",
        "PYTHONUNBUFFERED": "",
        "SEED": "a=b",
    }


def test_config_file_lies_beneath_the_flags(tmp_path):
    text = """
    controller: mpi
    params: {fusion_threshold_mb: 32, cycle_time: 1}
    timeline: {filename: null, mark_cycles: false}
    stall_check: {enabled: false, warning_time_seconds: 5, shutdown_time_seconds: 6}
    """
    job, notices = with_config(tmp_path, text, "--gloo --stall-check-warning-time-seconds 7")
    assert job.environment["HOROVOD_STALL_CHECK_DISABLE"] == "1"
    assert job.environment["HOROVOD_STALL_CHECK_TIME_SECONDS"] == "7"
    assert job.environment["HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"] == "6"
    assert [text.split()[1] for text in notices] == ["params.cycle_time"]
    assert job.environment["HOROVOD_FUSION_THRESHOLD"] == "33554432"
    assert job.mpi is None
    assert with_config(tmp_path, text)[0].mpi is not None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("controller: ring", "takes gloo or mpi"),
        ("timeline: {mark_cycles: 3}", "timeline.mark_cycles in .* takes true or false"),
        ("stall_check: {warning_time_seconds: -1}", "warning_time_seconds in .* takes a number"),
        ("stall_check: {enabled: maybe}", "takes true or false"),
        ("[1, 2]", "must hold sections"),
        ("a: [", "not valid YAML"),
    ],
)
def test_bad_config_files(tmp_path, text, message):
    with pytest.raises(LaunchError, match=message):
        with_config(tmp_path, text)


def test_cores_are_divided_unless_the_user_chose():
    assert set(thread_limits({}, 9, 2).values()) == {"4"}
    assert thread_limits({"OMP_NUM_THREADS": ""}, 2, 5)["OMP_NUM_THREADS"] == "1"
    assert thread_limits({"OMP_NUM_THREADS": "3"}, 8, 2) == {}
    assert thread_limits({"MKL_NUM_THREADS": "3"}, 8, 2) == {"OMP_NUM_THREADS": "4"}
