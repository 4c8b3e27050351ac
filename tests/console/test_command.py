"""How `halay console` starts and ends, and what outlives it."""

import fcntl
import signal
import sys

import httpx
import psutil
import pytest

from halay._cli.main import main
from tests.rig.cluster import wait_until


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HALAY_HOME", str(tmp_path))
    return tmp_path


def test_a_missing_extra(home, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["console"]) == 1
    assert 'needs uvicorn. Run `pip install ".[cluster]"`' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "mode", "message"), [("a" * 48, 0o644, "Other users may have read"), ("", 0o600, "holds no token")]
)
def test_an_unsafe_token(home, capsys, text, mode, message):
    (home / "console-token").write_text(text)
    (home / "console-token").chmod(mode)
    assert main(["console"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--port=65536", "--port=x", "--allow-host=a.test:80", "--allow-host=*", "--host="])
def test_a_bad_option(home, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["console", option])
    assert " is no " in capsys.readouterr().err


@pytest.mark.slow
def test_an_address_that_cannot_be_had(console):
    taken = console.halay("console", "--port", str(console.port))
    assert (taken.returncode, taken.stdout) == (1, "") and f"Port {console.port} is taken" in taken.stderr
    foreign = console.halay("console", "--host", "down.test")
    assert foreign.returncode == 1 and "an address of this machine" in foreign.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_ending_it_takes_back_a_create(unstarted, number):
    unstarted.hold_creates()
    console = unstarted.start()
    create = console.begin("POST", "clusters", {"name": "demo"})
    wait_until(lambda: console.states() == {"demo": "Creating"}, "the create")
    assert console.end(number) in (128 + number, -number)
    assert create.result().status_code == 503
    wait_until(lambda: not console.processes("halay"), "the change to end")
    assert not list((console.home / "clusters").iterdir())


@pytest.mark.slow
def test_a_create_outlives_its_caller_and_a_killed_console(unstarted):
    gate = unstarted.hold_creates()
    console = unstarted.start()
    assert console.states() == {}
    with pytest.raises(httpx.ReadTimeout):
        console.call("POST", "clusters", {"name": "demo"}, timeout=httpx.Timeout(60, read=1))
    wait_until(lambda: console.states() == {"demo": "Creating"}, "the create")
    console.end(signal.SIGKILL)
    gate.write_text("true")
    console.start()
    wait_until(lambda: console.states() == {"demo": "Running"}, "the create to end")


@pytest.mark.slow
def test_stuck_calls_hold_up_neither_others_nor_the_end(console):
    (server,) = psutil.Process(console.process.pid).children()
    with open(console.home / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stuck = [console.begin("DELETE", "images/none") for _ in range(60)]
        wait_until(lambda: server.num_threads() > 60, "all calls to wait")
        assert console.states() == {}
        assert console.end() == 130
    assert {call.result().status_code for call in stuck} == {503}


def test_clusters_and_jobs_outlive_the_console_and_start_again_after_a_reboot(console):
    console.create()
    job = console.call("POST", "clusters/demo/job", {"command": "echo kept > ~/note; echo begun; sleep 1000"})["job"]
    token = console.token
    assert console.end() == 130
    console.start(port=console.port)
    assert console.token == token and console.states() == {"demo": "Running"}
    found = console.wait_for_job(lambda job: job["log"])
    assert (found["id"], found["state"], found["log"]) == (job["id"], "Running", "begun\n")

    console.kill_cluster()
    assert console.states() == {"demo": "Stopped"}
    assert console.refusal("GET", "clusters/demo/job")[0] == 409
    assert console.call("POST", "clusters/demo/start")["state"] == "Running"
    lost = console.call("GET", "clusters/demo/job")["job"]
    assert (lost["state"], lost["exit_code"], lost["log"]) == ("Lost", None, "begun\n")
    console.call("POST", "clusters/demo/job", {"command": "cat ~/note"})
    assert console.wait_for_job(lambda job: job["state"] == "Succeeded")["log"] == "kept\n"
