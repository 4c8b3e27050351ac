"""The command that `--mpi` makes, and how its output is taken apart. No MPI runs here."""

import base64
import collections

import pytest

from halay._launch.job import LaunchError
from halay._launch.link import MPIRUN, Kind
from halay._launch.mpi_output import RESULT_MARK, MpiOutput
from halay._launch.mpirun import logs_in_by_ssh, with_mpirun
from tests.launch.test_options import job_for

OPEN_MPI = "mpirun (Open MPI) 4.1.4"


def mpi_job(flags, version=OPEN_MPI, **environment):
    return with_mpirun(job_for(f"--mpi {flags} train", **environment)[0], "mpirun", version)


def test_the_users_arguments_replace_the_default_binding():
    assert "--bind-to none --map-by slot" in " ".join(mpi_job("-np 2").command)
    assert "none" not in mpi_job("-np 2 --binding-args '--bind-to core'").command
    command = mpi_job("""-np 2 --mpi-args '-bind-to socket -x "A=b c"'""").command
    assert (command[-5:], "none" in command) == (["-bind-to", "socket", "-x", "A=b c", "train"], False)


@pytest.mark.parametrize("version", [OPEN_MPI, "HYDRA build details:"])
def test_variables_are_named_on_the_command_line_but_not_shown(version):
    command = " ".join(mpi_job("-H a.test", version, TOKEN="hunter2").command)
    assert ("TOKEN" in command, "hunter2" in command) == (True, False)


def test_a_sites_own_way_to_its_hosts_is_left_alone():
    assert logs_in_by_ssh(job_for("--mpi -H a.test x")[0])
    assert not logs_in_by_ssh(job_for("--mpi -H a.test x", OMPI_MCA_plm_rsh_agent="/etc/mpi/kubexec.sh")[0])
    assert "OMPI_MCA_plm_rsh_args" not in mpi_job("-H a.test", OMPI_MCA_plm_rsh_agent="rsh").environment


def test_refusals():
    with pytest.raises(LaunchError, match="knows Open MPI and MPICH, but mpirun says 'Other MPI'"):
        mpi_job("-np 2", "Other MPI\n")
    with pytest.raises(LaunchError, match="one SSH user and port for all hosts"):
        mpi_job("-H me@a.test,b.test")


@pytest.mark.parametrize("step", [1, 2, 7, 1000])
def test_output_is_sorted_by_rank_however_it_is_cut(step):
    result = RESULT_MARK + base64.b64encode(b"the result") + b"\n"
    pieces = [(0, b"a [1,"), (1, b"b\n"), (0, b"2] c\n"), (1, b"\x1ed" + result[:5]), (0, b"e"), (1, result[5:20])]
    pieces += [(0, b"f\n"), (1, result[20:])]
    merged = b"".join(b"[1,%d]<stdout>:%s" % piece for piece in pieces) + b"its own\n[1"
    output, streams = MpiOutput(Kind.STDOUT, 2), collections.defaultdict(bytes)
    for data in [*(merged[start : start + step] for start in range(0, len(merged), step)), b""]:
        for kind, rank, body in output.feed(data):
            streams[kind, rank] += body
    assert streams == {
        (Kind.STDOUT, 0): b"a [1,2] c\nef\n",
        (Kind.STDOUT, 1): b"b\n\x1ed",
        (Kind.RESULT, 1): b"the result",
        (Kind.STDOUT, MPIRUN): b"its own\n[1",
    }
