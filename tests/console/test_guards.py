"""Who may use the console."""

import re
import stat

import pytest


def test_only_the_owners_requests_pass(unstarted):
    console = unstarted.start("--allow-host", "Console.test")
    assert console.url.startswith("http://127.0.0.1:") and console.errors == ""
    assert stat.S_IMODE((console.home / "console-token").stat().st_mode) == 0o600

    paths = console.call("GET", "openapi.json")["paths"]
    calls = [(method, re.sub(r"{\w+}", "demo", path)) for path, methods in paths.items() for method in methods]
    for method, path in [*calls, ("GET", "/api/v1/openapi.json"), ("GET", "/docs"), ("GET", "/static/other.js")]:
        response = console.fetch(method, console.url + path)
        assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer"), path
    token = console.token
    for wrong in ("Bearer", f"Bearer {token[:-1]}", f"Bearer {token}0", f"Basic {token}", token, b"Bearer \xe9"):
        assert console.refusal("GET", "clusters", headers={"Authorization": wrong})[0] == 401
    as_cookie = console.fetch(
        "GET", f"{console.url}/api/v1/clusters?token={token}", headers={"Cookie": f"token={token}"}
    )
    assert as_cookie.status_code == 401

    for host in ("other.test", "localhost.other.test", "other.test@localhost", "127.0.0.1.other.test:80", ""):
        status, _, message = console.refusal("GET", "clusters", headers={"Host": host})
        assert status == 403 and "--allow-host" in message
        assert console.fetch("GET", console.url, headers={"Host": host}).status_code == 403
    for host in ("localhost:9", "[::1]:9", "console.TEST"):
        console.call("GET", "clusters", headers={"Host": host, "Origin": f"http://{host}"})
    console.call("GET", "clusters", headers={"Host": "console.test", "Origin": "https://console.test"})

    foreign = [{"Origin": origin} for origin in ("http://other.test", "null", f"http://127.0.0.1:{console.port + 1}")]
    for headers in [*foreign, {"Sec-Fetch-Site": "cross-site"}, {"Sec-Fetch-Site": "same-site"}]:
        assert console.refusal("POST", "clusters", {"name": "demo"}, headers=headers)[0] == 403
    preflight = console.fetch("OPTIONS", f"{console.url}/api/v1/clusters", headers=foreign[0])
    assert preflight.status_code == 403 and console.states() == {}

    page = console.fetch("GET", console.url)
    assert page.status_code == 200 and token not in page.text
    for response in (page, preflight, as_cookie, console.begin("GET", "clusters").result()):
        policy = response.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        assert response.headers["Referrer-Policy"] == "no-referrer"
        assert not [name for name in response.headers if name.startswith(("set-cookie", "access-control"))]


@pytest.mark.slow
def test_it_and_jupyterlab_listen_on_loopback_alone(console):
    console.create()
    ports = console.port, console.call("POST", "clusters/demo/jupyter")["port"]
    listening = [line.split()[3] for line in console.rig.run(["ss", "-Htln"]).splitlines()]
    for port in ports:
        assert [each for each in listening if each.endswith(f":{port}")] == [f"127.0.0.1:{port}"]


@pytest.mark.slow
def test_another_address_comes_with_a_warning(unstarted):
    console = unstarted.start("--host", "0.0.0.0")
    assert console.url == f"http://login.test:{console.port}" and "plain HTTP" in console.errors
    console.url = f"http://{console.rig.address()}:{console.port}"
    assert console.states() == {}
    console.call("GET", "clusters", headers={"Host": "login.test"})
    assert console.refusal("GET", "clusters", headers={"Host": console.rig.address("node1.test")})[0] == 403


@pytest.mark.slow
def test_ipv6(unstarted):
    console = unstarted.start("--host", "::1")
    assert console.url == f"http://[::1]:{console.port}" and console.errors == ""
    console.create()
    lab = console.call("POST", "clusters/demo/jupyter")
    assert console.fetch("GET", f"http://[::1]:{lab['port']}/api/status?token={lab['token']}").status_code == 200
