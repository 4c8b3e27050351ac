"""Starting on three real SSH hosts: what the ranks get, and what is said of a host that cannot take part."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import pytest

import halay
from tests.launch.jobs import HALAY_RUN, clean_environment, output_of, python, read_until, run, started
from tests.launch.remote import THREE, everywhere, matching, replaced, rewritten, run_on, running_on
from tests.launch.test_passthrough import AWKWARD, OF_TORCHRUN
from tests.requirements import require_programs
from tests.rig.layout import FOLDER, HOME


def test_ranks_run_where_the_list_puts_them(cluster, tmp_path):
    (tmp_path / "hosts").write_text(
        "# four\nnode1.test slots=2 max_slots=4\n\nlogin.test\nguest@node2.test port=2222\n"
    )
    script = (
        "echo $(hostname) $HOROVOD_HOSTNAME $HOROVOD_LOCAL_RANK/$HOROVOD_SIZE ${SSH_CONNECTION##* } $(pwd) $(umask)"
    )
    result = run_on(cluster, "\N{EN DASH}hostfile", "hosts", "sh", "-c", script, cwd=tmp_path, umask=0o027)
    assert (result.returncode, result.stderr) == (0, b"")
    assert [output_of(rank, result.stdout)[0].decode() for rank in range(4)] == [
        f"node1.test node1.test 0/4 22 {tmp_path} 0027",
        f"node1.test node1.test 1/4 22 {tmp_path} 0027",
        f"login.test login.test 0/4 {tmp_path} 0027",
        f"node2.test node2.test 0/4 2222 {tmp_path} 0027",
    ]
    assert everywhere(cluster) == []


def test_the_environment_and_arguments_arrive_byte_for_byte(cluster, tmp_path):
    given = {b"V%d" % index: value for index, value in enumerate(AWKWARD)}
    given |= {b"BASH_FUNC_greet%%": b"() {  echo hi\n}", b"caf\xe9": b"1", b"CUDA_VISIBLE_DEVICES": b"3"}
    given |= {b"PYTHONPATH": b"/it's:" + os.environb.get(b"PYTHONPATH", b""), b"PATH": os.environb[b"PATH"]}
    of_this_host = {b"DISPLAY": b":0", b"SSH_AUTH_SOCK": b"/no/agent", b"HOSTNAME": b"login.test"}
    code = "open('seen', 'wb').write(open('/proc/self/environ', 'rb').read()); print(*map(os.fsencode, sys.argv[1:]))"
    result = run_on(cluster, "-H", "node1.test", *python(code), *AWKWARD, env=given | of_this_host, cwd=tmp_path)
    assert output_of(0, result.stdout) == [" ".join(map(repr, AWKWARD)).encode()]
    seen = dict(entry.split(b"=", 1) for entry in (tmp_path / "seen").read_bytes().split(b"\0")[:-1])
    ours = re.compile(rb"HOROVOD_.*|HALAY_.*|.*_THREADS|PYTHONUNBUFFERED|SSH_C.*|" + OF_TORCHRUN)
    theirs = {name: value for name, value in seen.items() if not ours.fullmatch(name)}
    assert theirs == given | {b"HOSTNAME": b"node1.test"}


def test_one_connection_a_host_and_no_secret_on_a_command_line(cluster, tmp_path):
    script = "echo $HALAY_SECRET > secret$HOROVOD_RANK; echo ready; exec sleep 600"
    options = {"ranks": 4, "cwd": tmp_path, "env": clean_environment(TOKEN="hunter2")}
    with running_on(cluster, "-H", "node1.test:3,node2.test", "sh", "-c", script, **options):
        assert len(matching(cluster, None, "BatchMode")) == 2
        commands = " ".join(word for process in everywhere(cluster) for word in process.cmdline())
        listening = cluster.run(["ss", "--no-header", "--listening", "--tcp", "--udp", "--processes"])
    (secret,) = {path.read_text().strip() for path in tmp_path.iterdir()}
    assert len(secret) >= 32
    assert secret not in commands
    assert "hunter2" not in commands
    assert "python" not in listening


@pytest.mark.parametrize("hosts", ["node1.test,localhost", "localhost,node1.test"])
def test_standard_input_reaches_rank_0_wherever_it_is(cluster, hosts):
    code = "print(sys.stdin.buffer.read() == bytes(range(256)) * 4000 * (rank == 0))"
    result = run_on(cluster, "-H", hosts, *python(code), input=bytes(range(256)) * 4000)
    assert output_of(0, result.stdout) == output_of(1, result.stdout) == [b"True"]


def test_input_that_nobody_reads_holds_nothing_up(cluster):
    with open("/dev/zero", "rb") as endless:
        assert run_on(cluster, "-H", "node1.test", "sh", "-c", "sleep 0.3; exit 4", stdin=endless).returncode == 4


@pytest.mark.parametrize(
    ("shell", "start_up"),
    [("bash", ".bashrc"), ("tcsh", ".tcshrc"), ("fish", ".config/fish/config.fish"), ("dash", ".profile")],
)
def test_login_shells_with_banners(cluster, shell, start_up):
    require_programs(shell)
    accounts = cluster.path(f"{FOLDER}/etc/passwd")
    banner = "echo Welcome\nsh -c 'echo noise >&2'\nprintf 'no newline'\n"
    with (
        rewritten(accounts, accounts.read_text().replace("/bin/bash", shutil.which(shell))),
        rewritten(cluster.home / start_up, banner),
    ):
        result = run_on(cluster, "-H", "node1.test", "echo", "it's !a $b")
    assert (result.stdout, result.stderr) == (b"[0]<stdout>:it's !a $b\n", b"")


def test_the_users_config_names_hosts_but_cannot_spoil_the_link(cluster):
    config = "Host far\n HostName node2.test\n ProxyJump node1.test\n RequestTTY force\n RemoteCommand top\n"
    with rewritten(cluster.home / ".ssh/config", config):
        result = run_on(cluster, "-H", "far", "sh", "-c", "echo $HOROVOD_HOSTNAME $(hostname)")
    assert result.stdout == b"[0]<stdout>:far node2.test\n"


def test_port_and_identity_flags(cluster):
    keys = cluster.home / ".ssh"
    (keys / "id_ed25519").rename(keys / "other")
    try:
        flags = ["-p", "2222", "-i", f"{HOME}/.ssh/other"]
        result = run_on(cluster, "-H", "node1.test", *flags, "sh", "-c", "echo ${SSH_CONNECTION##* }")
    finally:
        (keys / "other").rename(keys / "id_ed25519")
    assert result.stdout == b"[0]<stdout>:2222\n"


def refusal(cluster, tmp_path, hosts, command=("touch", "ran"), launcher=None, **options):
    """What the user is told of a job that must fail before any rank has started."""
    options = {"cwd": tmp_path} | options
    began = time.monotonic()
    if launcher:
        result = run("-H", hosts, *command, launcher=[*cluster.prefix(), *launcher], **options)
    else:
        result = run_on(cluster, "-H", hosts, *command, **options)
    assert time.monotonic() - began < 20  # It takes under 10 s on an idle machine.
    assert (result.returncode != 0, result.stdout, list(tmp_path.rglob("ran"))) == (True, b"", [])
    assert everywhere(cluster) == []
    return result.stderr.decode()


@pytest.mark.parametrize(
    ("host", "problem", "fix"),
    [
        ("down.test", "down.test: it does not answer", "Check that it is up"),
        ("unknown.test", "unknown.test: its name is not known", "Check the spelling"),
        ("keyless@node2.test", "node2.test: it accepts none of your keys", "ssh-copy-id keyless@node2.test"),
    ],
)
def test_a_failed_login_names_the_host_and_the_fix(cluster, tmp_path, host, problem, fix):
    said = refusal(cluster, tmp_path, f"localhost,node1.test,{host}")
    assert problem in said
    assert fix in said


def test_a_closed_port_is_named_even_if_the_config_silences_the_client(cluster, tmp_path):
    with rewritten(cluster.home / ".ssh/config", "LogLevel QUIET\n"):
        said = refusal(cluster, tmp_path, "node1.test", ("-p", "2223", "touch", "ran"))
    assert "node1.test: it refuses the connection" in said


@pytest.mark.parametrize(
    ("jump", "user", "problem", "fix"),
    [
        (
            "keyless@node1.test",
            "root",
            "the login stops at the jump host keyless@node1.test: ",
            "id keyless@node1.test`",
        ),
        ("unknown.test", "root", "the login stops at the jump host unknown.test: its name", "Check the spelling"),
        ("node1.test", "keyless", "it accepts none of your keys", "`ssh-copy-id -p 2222 keyless@far`"),
    ],
)
def test_a_jump_host_is_told_from_the_host_behind_it(cluster, tmp_path, jump, user, problem, fix):
    with rewritten(cluster.home / ".ssh/config", f"Host far\n HostName node2.test\n ProxyJump {jump}\n"):
        said = refusal(cluster, tmp_path, f"{user}@far", ("-p", "2222", "touch", "ran"))
    assert f"cannot start on far: {problem}" in said
    assert fix in said


def test_the_fix_for_a_changed_key_works_for_an_alias_on_another_port(cluster, tmp_path):
    keys = cluster.home / ".ssh"
    with (
        rewritten(keys / "config", "Host far\n HostName node2.test\n Port 2222\n"),
        rewritten(keys / "known_hosts", "[node2.test]:2222 " + (keys / "id_ed25519.pub").read_text()),
    ):
        cluster.run(["sh", "-c", refusal(cluster, tmp_path, "far").split("`")[1]])
        assert run_on(cluster, "-H", "far", "true").returncode == 0


@pytest.mark.slow
def test_a_host_that_drops_packets(cluster, tmp_path):
    cluster.cut("node2.test")
    assert "node2.test: it does not answer" in refusal(cluster, tmp_path, THREE)


def test_a_login_that_hangs(cluster, tmp_path):
    with rewritten(cluster.home / ".bashrc", "cat > /dev/null\n"):
        said = refusal(cluster, tmp_path, "node1.test", ("--start-timeout", "1", "touch", "ran"))
    assert "node1.test is not ready after 1 s" in said


@pytest.mark.slow
def test_a_prompt_in_a_start_up_file_is_shown_long_before_the_time_is_up(cluster):
    launcher = [*cluster.prefix(), *HALAY_RUN]
    with (
        rewritten(cluster.home / ".bashrc", "printf 'Token: '; cat > /dev/null\n"),
        started("-H", "localhost,node1.test", "--start-timeout", "600", "true", launcher=launcher) as job,
    ):
        said = read_until(job.stderr.fileno(), b"    Token:\n").decode()
    assert said.startswith("halay: still waiting for node1.test, for up to 600 s.")
    assert "`ssh node1.test true`" in said


def test_new_host_keys_are_accepted_unless_the_config_forbids_it_and_changed_ones_never(cluster, tmp_path):
    known = cluster.home / ".ssh/known_hosts"
    with rewritten(known, ""):
        with rewritten(cluster.home / ".ssh/config", "StrictHostKeyChecking yes\n"):
            assert "node1.test: its host key is not known" in refusal(cluster, tmp_path, "node1.test")
        assert run_on(cluster, "-H", "node1.test", "true").returncode == 0
        assert "node1.test" in known.read_text()
    with rewritten(known, "node1.test " + (cluster.home / ".ssh/id_ed25519.pub").read_text()):
        assert "ssh-keygen -R node1.test" in refusal(cluster, tmp_path, "node1.test")


def test_a_missing_folder_script_or_program(cluster, tmp_path):
    folder = tmp_path / "project"
    (folder / "inner").mkdir(parents=True)
    (folder / "train.py").write_text(f"#!{sys.executable}\nopen('ran', 'w')\n")
    (folder / "train.py").chmod(0o755)
    with replaced(cluster, "node2.test", folder):
        said = refusal(cluster, tmp_path, THREE, cwd=folder / "inner")
        assert f"cannot enter {folder}/inner on node2.test" in said
        said = refusal(cluster, tmp_path, THREE, [sys.executable, "-u", "train.py"], cwd=folder)
        assert f"node2.test has no {folder}/train.py. Copy it" in said
        said = refusal(cluster, tmp_path, THREE, ["./train.py"], cwd=folder)
        assert "cannot run './train.py' on node2.test" in said


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    """A Python and a copy of Halay that a test can take from one host."""
    folder = tmp_path_factory.mktemp("installation")
    venv.create(folder / "env", symlinks=True)
    shutil.copytree(Path(halay.__file__).parent, folder / "lib/halay")
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder / "env")}))
    (packages / "halay.pth").write_text(f"{folder / 'lib'}\n")
    (folder / "old.py").write_text("VERSION = '0.1'\n")
    (folder / "newer.pth").write_text(f"{folder / 'lib'}\nimport sys; sys.version_info = (3, 99, 0)\n")
    return folder, packages.relative_to(folder)


@pytest.mark.parametrize(
    ("path", "other", "problem"),
    [
        ("env", None, "node2.test has no {folder}/env/bin/python. Every host needs"),
        ("lib", None, "Halay is not installed on node2.test"),
        ("lib/halay/_version.py", "old.py", "node2.test has Halay 0.1, but this machine has"),
        ("{packages}/halay.pth", "newer.pth", "is Python 3.99 on node2.test, but"),
    ],
)
def test_another_installation(cluster, tmp_path, installation, path, other, problem):
    folder, packages = installation
    environment = {name: value for name, value in clean_environment().items() if name != "PYTHONPATH"}
    launcher = [folder / "env/bin/python", "-m", "halay", "run"]
    with replaced(cluster, "node2.test", folder / path.format(packages=packages), other and folder / other):
        said = refusal(cluster, tmp_path, "node1.test,node2.test", launcher=launcher, env=environment)
    assert problem.format(folder=folder) in said


def test_a_missing_client(cluster, tmp_path):
    said = refusal(cluster, tmp_path, "node1.test", env=clean_environment(PATH=str(tmp_path)))
    assert "cannot run ssh to reach node1.test" in said


def test_a_function_runs_across_hosts(cluster):
    code = """if True:
    import halay, os, socket
    data = os.urandom(3_000_000)
    results = halay.run(lambda: (socket.gethostname(), data[::-1]), np=3, hosts="node1.test:2,node2.test")
    assert results == [(f"node{number}.test", data[::-1]) for number in (1, 1, 2)]
    halay.run(lambda: 1 / (socket.gethostname() != "node2.test"), np=2, hosts="node1.test,node2.test")
    """
    result = run("-c", code, launcher=[*cluster.prefix(), sys.executable], stderr=subprocess.STDOUT)
    assert result.stdout.decode().endswith("division by zero\nhalay: rank 1 (node2.test) exited with code 1.\n")
