"""Arguments, variables, input and output arrive as they were sent."""

import os
import re
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from halay._config import usable_cores
from tests.launch.jobs import (
    DEADLINE_SECONDS,
    HALAY_RUN,
    clean_environment,
    last_line,
    output_of,
    python,
    read_until,
    rows,
    run,
    started,
    wait_until,
)

AWKWARD = [b"64(x2)", b'{"a": [1, "b c"]}', b"two\nlines", b"\xff\xfe caf\xc3\xa9", b"$HOME `x` *'", b""]
OF_TORCHRUN = rb"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_.*|TORCHELASTIC_.*|(GLOO|TP)_SOCKET_IFNAME"


@pytest.mark.parametrize("locale", [{}, {b"LC_CTYPE": b"C"}, {b"LC_CTYPE": b"C.UTF-8"}, {b"LC_ALL": b"C"}])
def test_ranks_get_the_same_environment_and_nothing_unexplained(tmp_path, locale):
    given = {b"V%d" % index: value for index, value in enumerate(AWKWARD)} | locale
    given |= {b"BASH_FUNC_greet%%": b"() {  echo hi\n}", b"caf\xe9": b"1", b"PATH": os.environb[b"PATH"]}
    given |= {name: value for name, value in os.environb.items() if name == b"PYTHONPATH"}
    assert run("-np", "1", "cp", "/proc/self/environ", tmp_path / "seen", env=given).returncode == 0
    seen = dict(entry.split(b"=", 1) for entry in (tmp_path / "seen").read_bytes().split(b"\0")[:-1])
    ours = re.compile(rb"HOROVOD_.*|HALAY_.*|.*_THREADS|PYTHONUNBUFFERED|" + OF_TORCHRUN)
    assert {name: value for name, value in seen.items() if not ours.fullmatch(name)} == given


def test_arguments_arrive_byte_for_byte():
    words = [*AWKWARD, b"--log", b"-np"]
    result = run("-np", "1", *python("print([os.fsencode(word) for word in sys.argv[1:]])"), *words)
    assert output_of(0, result.stdout) == [repr(words).encode()]


def test_ranks_know_their_place_and_share_the_cores():
    script = "echo $HOROVOD_RANK $HOROVOD_SIZE $HOROVOD_LOCAL_RANK $HOROVOD_HOSTNAME $OMP_NUM_THREADS"
    result = run("-H", "localhost,127.0.0.1", "sh", "-c", script, env=clean_environment(HOROVOD_RANK="9"))
    assert result.stderr == b""
    for rank in range(2):
        expected = f"{rank} 2 {rank} {socket.gethostname()} {max(1, usable_cores() // 2)}"
        assert output_of(rank, result.stdout) == [expected.encode()]


def test_ranks_start_with_the_usual_signals_and_no_stray_descriptors():
    result = run("-np", "1", "grep", "^Sig[IB]", "/proc/self/status")
    blocked, ignored = (int(line.split()[1], 16) for line in output_of(0, result.stdout))
    assert blocked == 0
    assert not [each for each in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT) if ignored >> each - 1 & 1]
    assert output_of(1, run("-np", "2", "ls", "/proc/self/fd").stdout) == [b"0", b"1", b"2", b"3"]


def test_only_rank_0_gets_standard_input():
    assert run("-np", "2", "cat", input=b"\xff in\nput").stdout == b"[0]<stdout>:\xff in\n[0]<stdout>:put\n"


def test_closed_standard_streams_are_harmless(tmp_path):
    closing = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *HALAY_RUN]
    assert run("-np", "2", "sh", "-c", "cat && echo a && echo b >&2 && exit 9", launcher=closing).returncode == 9


def test_long_lines_of_both_streams_never_mix():
    code = """
    for size in [3_000_000, *range(300)]:
        print(str(rank) * size)
        print("ab"[rank] * size, file=sys.stderr)
    """
    output = run("-np", "2", *python(code), stderr=subprocess.STDOUT).stdout
    sizes = [3_000_000, *range(300)]
    assert output.count(b"\n") == 4 * len(sizes)
    for rank, stream, letter in [(0, "stdout", b"0"), (1, "stdout", b"1"), (0, "stderr", b"a")]:
        assert output_of(rank, output, stream) == [letter * size for size in sizes]


def test_output_appears_while_the_job_runs_and_only_the_heartbeat_wakes_an_idle_job():
    with started("-np", "2", "--heartbeat-timeout-seconds", "0", *python("print('ready'); time.sleep(600)")) as job:
        read_until(job.stdout.fileno(), b"ready\n", 2)
        watched = [psutil.Process(job.pid), *psutil.Process(job.pid).children()]

        def slept_throughout():
            before = [(each.num_ctx_switches(), each.cpu_times()) for each in watched]
            time.sleep(0.25)  # The agent looks for frozen ranks twice a second.
            return before == [(each.num_ctx_switches(), each.cpu_times()) for each in watched]

        wait_until(slept_throughout)


def test_a_slow_reader_holds_the_ranks_back_and_loses_nothing(tmp_path):
    code = "[os.write(1, b'%999d\\n' % n) for n in range(20_000)]; open('done', 'w')"
    with started("-np", "1", *python(code), cwd=tmp_path) as job:
        first = job.stdout.read(1)
        time.sleep(0.5)
        assert not (tmp_path / "done").exists()
        rest, _ = job.communicate(timeout=DEADLINE_SECONDS)
    assert [int(line) for line in output_of(0, first + rest)] == list(range(20_000))


def test_a_closed_reader_ends_the_job():
    with started("-np", "2", "yes") as job:
        job.stdout.read(1)
        job.stdout.close()
        assert job.wait(DEADLINE_SECONDS) == 128 + signal.SIGPIPE
        assert job.stderr.read() == b"halay: stopped: the output was closed.\n"


def test_a_full_disk_is_reported_once_and_the_job_goes_on():
    with open("/dev/full", "wb") as full:
        result = run("-np", "2", "sh", "-c", "echo a; echo b >&2", stdout=full)
    assert result.returncode == 0
    assert result.stderr.count(b"No space left") == 1
    assert output_of(1, result.stderr, "stderr") == [b"b"]


def test_output_files_have_horovods_layout(tmp_path):
    result = run("-np", "11", "--output-filename", "a/b", "sh", "-c", "printf o; echo e >&2", cwd=tmp_path)
    assert sorted(os.listdir(tmp_path / "a/b")) == [f"rank.{rank:02}" for rank in range(11)]
    assert (tmp_path / "a/b/rank.03/stdout").read_bytes() == b"[3]<stdout>:o\n"
    assert (tmp_path / "a/b/rank.10/stderr").read_bytes() == b"[10]<stderr>:e\n"
    assert output_of(3, result.stdout) == [b"o"]


def test_an_unusable_output_folder_is_refused_before_the_start(tmp_path):
    (tmp_path / "file").touch()
    result = run("-np", "1", "--output-filename", "file", "touch", "ran", cwd=tmp_path)
    assert result.returncode == 2
    assert "--output-filename takes a writable folder" in last_line(result.stderr)
    assert os.listdir(tmp_path) == ["file"]


def test_timestamps():
    stamp, _, rest = run("-np", "1", "-prefix-timestamp", "echo", "hi").stdout.decode().partition("[")
    assert abs(time.mktime(time.strptime(stamp)) - time.time()) < DEADLINE_SECONDS
    assert rest == "0]<stdout>:hi\n"


def test_tqdm_in_a_file():
    code = "import tqdm\nfor _ in tqdm.trange(50, mininterval=0, ascii=True, desc=f'r{rank}'): time.sleep(0.001)"
    shown = rows(run("-np", "2", *python(code)).stderr)[:-1]
    assert [row for row in shown if not re.fullmatch(r"\[(\d)\]<stderr>:(r\1: [^r]*)?", row)] == []
    assert all(any(f"r{rank}: 100%" in row for row in shown) for rank in range(2))


def test_many_ranks_fit_a_low_descriptor_limit_and_keep_it():
    limited = ["sh", "-c", 'ulimit -Sn 32; exec "$@"', "sh", sys.executable, "-m", "halay", "run"]
    result = run("-np", "40", "sh", "-c", "ulimit -Sn", launcher=limited)
    assert output_of(39, result.stdout) == [b"32"]
