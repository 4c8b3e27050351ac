"""JupyterLab and its tunnel. The walk uses it from a browser."""

import signal
import socket
import venv

import pytest

from tests.rig.cluster import wait_until

pytestmark = pytest.mark.slow


def attempts_to_leave(rig):
    """The kernel's counts of packets with no route, and of datagrams that nobody took, as with a name server's."""
    rows = [line.split() for line in rig.run(["cat", "/proc/net/snmp"]).splitlines()]
    counts = {
        name: value
        for names, values in zip(rows[::2], rows[1::2], strict=True)
        for name, value in zip(names, values, strict=True)
    }
    return counts["OutNoRoutes"], counts["NoPorts"]


def get(console, lab, path, token=None):
    headers = {"Authorization": f"token {lab['token'] if token is None else token}".strip()}
    return console.fetch("GET", f"http://127.0.0.1:{lab['port']}/{path}", headers=headers)


def test_it_needs_its_token_and_contacts_nothing(console):
    (console.storage / "random.py").write_text("raise SystemExit('this is not the standard library')")
    console.create(variables=["JUPYTER_TOKEN=guessable"])
    before = attempts_to_leave(console.rig)
    first, second = [console.begin("POST", "clusters/demo/jupyter") for _ in range(2)]
    lab = first.result().json()
    assert lab == second.result().json() and lab["token"] != console.token
    for path in ("api/contents", "api/terminals", "api/kernels"):
        assert {get(console, lab, path, wrong).status_code for wrong in ("", "guessable", console.token)} == {403}
    assert [entry["name"] for entry in get(console, lab, "api/contents").json()["content"]] == ["random.py"]
    for path in ("lab", "lab/api/news", "lab/api/update", "lab/api/extensions?refresh=1"):
        assert get(console, lab, path).status_code == 200
    assert attempts_to_leave(console.rig) == before
    assert not console.processes(lab["token"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_tunnel_ends_with_the_console_and_jupyterlab_goes_on(console, number):
    console.create()
    lab = console.call("POST", "clusters/demo/jupyter")
    with console.inside.submit(socket.create_connection, ("127.0.0.1", lab["port"])).result():
        assert get(console, lab, "api/status").status_code == 200
        console.end(number)
        wait_until(lambda: not console.processes("ExitOnForwardFailure"), "the tunnel to end")
    again = console.start(port=console.port).call("POST", "clusters/demo/jupyter")
    assert again["token"] == lab["token"] and get(console, again, "api/status").status_code == 200


def test_each_cluster_has_its_own_and_a_restart_makes_it_anew(console):
    labs = []
    for name in ("demo", "other"):
        console.create(name)
        labs.append(console.call("POST", f"clusters/{name}/jupyter"))
    assert console.port < labs[0]["port"] < labs[1]["port"]
    assert get(console, labs[1], "api/status", labs[0]["token"]).status_code == 403
    console.call("POST", "clusters/demo/stop")
    console.call("POST", "clusters/demo/start")
    anew = console.call("POST", "clusters/demo/jupyter")
    assert anew["token"] != labs[0]["token"] and get(console, anew, "api/status").status_code == 200


def test_an_image_that_lacks_it_or_has_a_broken_one(console, tmp_path):
    venv.create(tmp_path / "image", symlinks=True)
    (packages,) = (tmp_path / "image/lib").glob("*/site-packages")
    (packages / "torch.py").touch()
    console.create(framework="pytorch", image=str(tmp_path / "image"))
    status, _, message = console.refusal("POST", "clusters/demo/jupyter")
    assert status == 409 and "pip install jupyterlab" in message
    (packages / "jupyterlab.py").write_text("raise SystemExit('tornado is too old')")
    status, _, message = console.refusal("POST", "clusters/demo/jupyter")
    assert status == 500 and "tornado is too old" in message

    # Jobs need nothing of the image but Python.
    console.call("POST", "clusters/demo/job", {"command": "echo 5 it/s"})
    assert console.wait_for_job(lambda job: job["state"] == "Succeeded")["throughput"]
