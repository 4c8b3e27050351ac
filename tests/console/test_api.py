"""The HTTP API, against real local clusters."""

import dataclasses
import json
import sys

import pytest

from halay._cluster.request import Request


def test_the_life_of_a_cluster(console):
    assert "--hostname demo-1" in console.call("POST", "dry-run", {"name": "demo"})["text"]
    assert console.call("GET", "clusters") == {"clusters": [], "problems": []}
    created = console.create()
    assert created["state"] == "Running"
    assert created == console.call("GET", "clusters/demo")
    assert console.call("GET", "clusters") == json.loads(console.halay("cluster", "list", "--json").stdout)
    assert console.refusal("POST", "clusters", {"name": "demo"})[:2] == (400, "name")
    assert console.call("POST", "clusters/demo/scale", {"nodes": 2})["hostfile"] == "demo-0 slots=1\ndemo-1 slots=1\n"
    assert "demo-1 is running" in console.call("GET", "clusters/demo/nodes/1/log")["text"]
    assert console.refusal("GET", "clusters/demo/nodes/2/log")[:2] == (400, "node")
    assert console.call("POST", "clusters/demo/stop")["state"] == "Stopped"
    assert console.refusal("POST", "clusters/demo/jupyter")[:2] == (409, None)
    assert console.call("DELETE", "clusters/demo") is None
    assert console.refusal("GET", "clusters/demo") == (404, None, "There is no cluster named 'demo'.")
    assert "`halay cluster list`" in console.halay("cluster", "show", "demo").stderr
    assert console.storage.is_dir() and not console.processes("demo")


def test_every_refusal_has_one_shape_and_every_call_is_described(console):
    for field, value in [
        ("name", "<b>x</b>; true"),
        ("name", None),
        ("nodes", "2"),
        ("nodes", True),
        ("nodes", 0),
        ("node_count", 2),
        ("framework", "caffe"),
        ("image", "none"),
        ("image", "/a\0b"),
        ("shm_size", "lots"),
        ("mounts", "/data"),
        ("mounts", [7]),
        ("variables", ["A=\ud800"]),
    ]:
        body = json.dumps({"name": "demo", field: value})
        refusal = console.refusal("POST", "dry-run", content=body, headers={"Content-Type": "application/json"})
        assert refusal[:2] == (400, field), refusal
    for body, kind in [(b"{", "application/json"), (b"[]", "application/json"), (b'{"name": "a"}', "text/plain")]:
        assert console.refusal("POST", "clusters", content=body, headers={"Content-Type": kind})[:2] == (400, None)
    assert console.refusal("POST", "clusters")[:2] == (400, None)
    assert console.refusal("POST", "clusters", {"name": "demo", "mounts": ["/no/such"]})[:2] == (400, "mounts")
    assert console.refusal("GET", "clusters/demo/job?offset=-1")[:2] == (400, "offset")
    assert console.refusal("POST", "clusters/demo/job", {"command": " "})[:2] == (400, "command")
    assert console.refusal("GET", "clusters/%00%ff")[:2] == (404, None)
    assert console.refusal("GET", "nothing")[:2] == (404, None)
    assert console.refusal("PUT", "clusters")[:2] == (405, None)
    assert console.states() == {}

    document = console.call("GET", "openapi.json")
    operations = {
        (method.upper(), path): each for path in document["paths"] for method, each in document["paths"][path].items()
    }
    assert all(each["description"] and "422" not in each["responses"] for each in operations.values())
    fields = document["components"]["schemas"]["NewCluster"]["properties"]
    assert list(fields) == [field.name for field in dataclasses.fields(Request)]


@pytest.mark.slow
def test_the_catalogue(console):
    def names(query):
        return [image["name"] for image in console.call("GET", f"images?{query}")["images"]]

    assert {"name": "pytorch", "title": "PyTorch"} in console.call("GET", "frameworks")["frameworks"]
    image = {"name": "mine", "location": sys.prefix, "frameworks": ["pytorch"]}
    assert console.call("POST", "images", image) == image | {"provider": "local", "built_in": False}
    assert names("framework=pytorch") == ["mine", "current"]
    assert names("framework=horovod") == ["current"] and names("provider=kubernetes") == []
    assert console.refusal("GET", "images?framework=caffe")[:2] == (400, "framework")
    for field, value in [("name", "mine"), ("location", "/no/such"), ("location", ""), ("frameworks", ["caffe"])]:
        assert console.refusal("POST", "images", image | {field: value})[:2] == (400, field)
    console.call("DELETE", "images/mine")
    assert console.refusal("DELETE", "images/current")[0] == 404
    assert [image["built_in"] for image in console.call("GET", "images")["images"]] == [True]


@pytest.mark.slow
def test_a_failed_create_leaves_nothing_and_a_damaged_record_hides_no_other(unstarted):
    gate = unstarted.hold_creates()
    console = unstarted.start()
    gate.write_text("echo no entropy >&2; exit 1")
    status, field, message = console.refusal("POST", "clusters", {"name": "demo"})
    assert (status, field) == (500, None) and "no entropy" in message and "no entropy" in console.errors
    assert not list((console.home / "clusters").iterdir())
    gate.write_text("true")
    console.create()
    (console.home / "clusters/other").mkdir()
    (console.home / "clusters/other/cluster.json").write_text("{")
    assert console.states() == {"demo": "Running"}
    assert "is damaged" in console.call("GET", "clusters")["problems"][0]
