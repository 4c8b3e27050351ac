"""The pages, off the straight walk."""

import json
import re
import sys

import pytest
from playwright.sync_api import expect

from tests.console.browser import button, cluster_state, field, job_panel
from tests.console.test_jobs import JOB, RANKS, has_ended

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><b>bold"


def open_cluster(console, page, **options):
    console.create(**options)
    page.goto(console.link)
    page.get_by_role("link", name="demo").click()
    expect(page.get_by_text("No job yet")).to_be_visible()


def tab_to(page, target):
    for _ in range(40):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab does not reach {target}")


def test_signing_in_and_losing_the_console(console, page):
    clusters = page.get_by_role("heading", name="No clusters yet")
    page.goto(f"{console.url}/#token=wrong")
    expect(page.get_by_role("alert")).to_contain_text("not this console's token")
    expect(field(page, "Token")).to_be_focused()
    page.keyboard.type(f"{console.token}\n")
    expect(clusters).to_be_visible()
    page.goto(f"{console.url}/#token=wrong")
    expect(page).to_have_url(f"{console.url}/#/")
    page.reload()
    expect(clusters).to_be_visible()
    assert page.context.cookies() == []

    console.end()
    expect(page.get_by_role("alert")).to_contain_text("The console does not answer")
    console.start(port=console.port)
    expect(page.get_by_role("alert")).to_have_count(0)

    console.end()
    (console.home / "console-token").unlink()
    console.start(port=console.port)
    expect(page.get_by_role("alert")).to_contain_text("The console has a new token")
    field(page, "Token").fill(console.link)
    button(page, "Sign in").click()
    button(page, "Sign out").click()
    page.reload()
    expect(field(page, "Token")).to_be_visible()


def test_the_form_keeps_what_was_typed(console, page):
    typed = {"Name": MARKUP, "Nodes": "3", "Shared memory": "64M", "Folder": "/no/such", "Path in the nodes": "/data"}
    page.goto(console.link)
    page.get_by_role("link", name="New cluster").click()
    page.get_by_role("radio", name="PyTorch").check()
    for label, text in typed.items():
        field(page, label).fill(text)
    field(page, "Read-only").check()
    page.get_by_text("Slots and variables").click()
    field(page, "Variables").fill("A=1\nB=two words")
    button(page, "Create cluster").click()
    expect(page.get_by_role("alert")).to_contain_text(MARKUP)
    expect(field(page, "Name")).to_be_focused()

    page.get_by_role("link", name="Images").click()
    page.go_back()
    page.reload()
    for label, text in typed.items():
        expect(field(page, label)).to_have_value(text)
    field(page, "Name").fill("demo")
    button(page, "Create cluster").click()
    expect(page.get_by_role("group", name="Storage").get_by_role("alert")).to_contain_text("/no/such is not a folder")
    field(page, "Folder").fill(str(console.storage))
    button(page, "Dry run").click()
    expect(page.get_by_role("dialog")).to_contain_text("--hostname demo-2")
    button(page, "Close").click()
    assert console.states() == {}
    button(page, "Create cluster").click()
    expect(cluster_state(page)).to_have_text("Running")
    cluster = console.call("GET", "clusters/demo")
    assert (cluster["framework"], cluster["size"], cluster["shm_bytes"]) == ("pytorch", 3, 64 << 20)
    assert cluster["mounts"] == [{"source": str(console.storage), "target": "/data", "read_only": True}]
    assert console.halay("cluster", "exec", "demo", "--", "printenv", "B").stdout == "two words\n"
    page.goto(f"{console.url}/#/new")
    expect(field(page, "Name")).to_have_value("")


def test_a_slow_create_that_fails_after_the_form_is_left(console, page):
    console.end()
    gate = console.hold_creates()
    page.goto(console.start().link)
    page.get_by_role("link", name="New cluster").click()
    field(page, "Name").fill("demo")
    button(page, "Create cluster").click()
    expect(page.get_by_text("Creating demo: 0 of 2 nodes run")).to_be_visible()
    expect(button(page, "Create cluster")).to_have_attribute("aria-busy", "true")
    page.get_by_role("link", name="Clusters", exact=True).click()
    expect(page.get_by_role("row", name="demo")).to_contain_text("Creating")
    gate.write_text("echo no entropy >&2; exit 1")
    page.get_by_role("link", name="Back to the form").click()
    expect(page.get_by_role("alert")).to_contain_text("no entropy")
    expect(field(page, "Name")).to_have_value("demo")


def test_the_catalogue_is_filtered_and_kubernetes_is_offered(console, page):
    console.call("POST", "images", {"name": "torch", "location": sys.prefix, "frameworks": ["pytorch"]})
    options = field(page, "Image").locator("option")
    page.goto(console.link)
    page.get_by_role("link", name="New cluster").click()
    expect(options).to_have_text(["current"])
    page.get_by_role("radio", name="PyTorch").check()
    expect(options).to_have_text(["torch", "current"])
    expect(field(page, "Namespace")).to_be_hidden()
    page.get_by_role("radio", name="Kubernetes").check()
    expect(options).to_have_text(["No image fits"])
    button(page, "Add image").click()
    field(page, "Image name").fill("torch")
    field(page, "Location").fill("registry.test/node:1")
    button(page, "Add to catalogue").click()
    expect(field(page, "Image name")).to_have_accessible_description(re.compile("named torch already"))
    field(page, "Image name").fill("pod")
    button(page, "Add to catalogue").click()
    expect(options).to_have_text(["pod"])

    # No Kubernetes is here, so the test answers in the console's place.
    refusal = {"error": {"message": "There is no such namespace.", "field": "namespace"}}
    page.route("**/api/v1/dry-run", lambda route: route.fulfill(status=400, body=json.dumps(refusal)))
    for label, text in {"Name": "demo", "Context": "lab", "Namespace": "team", "Volume claim": "data"}.items():
        field(page, label).fill(text)
    with page.expect_request("**/api/v1/dry-run") as sent:
        button(page, "Dry run").click()
    wanted = {"provider": "kubernetes", "image": "pod", "context": "lab", "namespace": "team", "mounts": ["data"]}
    assert wanted.items() <= sent.value.post_data_json.items()
    expect(field(page, "Namespace")).to_be_focused()

    page.get_by_role("link", name="Images").click()
    button(page, "Remove torch").click()
    button(page, "Remove image").click()
    expect(page.get_by_role("rowheader")).to_have_text(["pod", "current"])


def test_a_cluster_by_keyboard_alone(console, page):
    def press(name):
        tab_to(page, button(page, name))
        page.keyboard.press("Enter")

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    open_cluster(console, page)
    tab_to(page, field(page, "Number of nodes"))
    page.keyboard.type("2\n")
    expect(page.get_by_role("row", name="demo-1")).to_contain_text("Running")
    press("Log of demo-1")
    expect(page.get_by_role("dialog")).to_contain_text("demo-1 is running")
    page.keyboard.press("Escape")
    expect(button(page, "Log of demo-1")).to_be_focused()
    press("Copy the SSH command")
    expect(button(page, "Copy the SSH command")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == console.call("GET", "clusters/demo")["ssh_command"]

    press("Delete")
    expect(button(page, "Cancel")).to_be_focused()
    page.keyboard.press("Enter")
    press("Stop")
    press("Stop cluster")
    expect(cluster_state(page)).to_have_text("Stopped")
    expect(button(page, "Open JupyterLab")).to_be_disabled()
    expect(button(page, "Start")).to_be_focused()
    page.keyboard.press("Enter")
    expect(cluster_state(page)).to_have_text("Running")


def test_changes_from_elsewhere_spare_focus_and_typing(console, page):
    open_cluster(console, page)
    console.call("POST", "clusters/demo/scale", {"nodes": 2})
    expect(field(page, "Number of nodes")).to_have_value("2")
    expect(field(page, "Command")).to_have_value(re.compile("-np 2"))
    field(page, "Number of nodes").fill("7")
    field(page, "Command").fill("python half-typ")
    console.call("POST", "clusters/demo/scale", {"nodes": 3})
    console.call("POST", JOB, {"command": "sleep 1000"})
    expect(page.get_by_role("row", name="demo-2")).to_contain_text("Running")
    expect(job_panel(page).get_by_role("status")).to_have_text("Running")

    console.kill_cluster()
    expect(cluster_state(page)).to_have_text("Stopped")
    page.keyboard.type("ed.py")
    expect(field(page, "Command")).to_have_value("python half-typed.py")
    expect(field(page, "Number of nodes")).to_have_value("7")
    button(page, "Start").click()
    expect(job_panel(page).get_by_role("status")).to_have_text("Lost")

    console.call("DELETE", "clusters/demo")
    expect(page.get_by_role("heading", name="There is no cluster named demo")).to_be_visible()
    expect(button(page, "Delete")).to_be_hidden()


def test_a_job_with_ranks_and_a_plot(console, page):
    (console.storage / "train.py").write_text(RANKS)
    open_cluster(console, page, nodes=2)
    button(page, "Start job").click()
    expect(page.get_by_role("log")).to_contain_text("[1]<stdout>:250 samples/s")
    expect(page.get_by_role("table", name="Ranks").get_by_role("row")).to_contain_text(["Rank", "demo-0", "demo-1"])
    plot = page.get_by_role("img", name="Throughput over time")
    expect(plot).to_have_accessible_name(re.compile("250 samples/s"))
    expect(plot).to_contain_text("seconds since the start")
    button(page, "collectives/s").click()
    expect(plot).to_contain_text("collectives/s")
    expect(button(page, "Start job")).to_be_disabled()

    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    button(page, "Stop job").click()
    expect(job_panel(page).get_by_role("status")).to_have_text("Stopped")

    field(page, "Command").fill("trap '' TERM; echo stubborn; sleep 1000")
    button(page, "Start job").click()
    expect(page.get_by_role("log").locator(".log-lines")).to_have_text("stubborn")
    button(page, "Stop job").click()
    button(page, "Kill job").click()
    button(page, "Kill it").click()
    expect(job_panel(page).get_by_role("status")).to_have_text("Stopped")


def test_a_log_stays_text_and_stays_bounded(console, page):
    open_cluster(console, page)
    log = page.get_by_role("log")
    lines = log.locator(".log-lines > div")
    first = rf"{MARKUP}\n\033[31mred\033[0m\r\n 10%%\r100%%\nlonger\r\033[Kok\n\033]0;title\007a\033[3"
    wait = "until [ -e {} ]; do sleep 0.1; done".format
    command = (
        f"printf '{first}'; {wait('one')}; echo 2mb; {wait('two')}; seq 300000; {wait('three')}; echo last; exit 4"
    )
    field(page, "Command").fill(command)
    page.keyboard.press("Enter")
    expect(lines).to_have_text([MARKUP, "red", "100%", "ok"])
    (console.storage / "one").touch()
    expect(lines).to_have_text([MARKUP, "red", "100%", "ok", "ab"])
    assert page.locator("main b, main img[src=x]").count() == 0

    (console.storage / "two").touch()
    expect(lines.last).to_have_text("300000")
    assert lines.all_text_contents() == [str(number) for number in range(298_001, 300_001)]
    assert log.evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight") < 2
    log.evaluate("log => log.scrollTop = 0")
    expect(log.get_by_text("Earlier output is in")).to_be_visible()
    (console.storage / "three").touch()
    expect(job_panel(page)).to_contain_text("exit code 4")
    expect(lines.last).to_have_text("last")
    assert log.evaluate("log => log.scrollTop") == 0

    console.call("POST", JOB, {"command": "echo another"})
    console.wait_for_job(has_ended)
    expect(lines).to_have_text(["another"])


def test_jupyterlab_with_pop_ups_blocked(console, page):
    page.add_init_script("window.open = () => null")
    open_cluster(console, page)
    button(page, "Open JupyterLab").click()
    address = page.get_by_role("link", name="Open it in a new tab").get_attribute("href")
    assert console.fetch("GET", address).status_code == 200


def test_a_cluster_whose_nodes_cannot_be_removed_can_be_forgotten(console, page):
    refusal = {"error": {"message": "The provider does not answer.", "field": None}}
    page.route(re.compile("force=false"), lambda route: route.fulfill(status=500, body=json.dumps(refusal)))
    open_cluster(console, page)
    button(page, "Delete").click()
    button(page, "Delete cluster").click()
    expect(page.get_by_role("alert")).to_contain_text("The provider does not answer.")
    button(page, "Forget it").click()
    button(page, "Forget cluster").click()
    expect(page.get_by_role("heading", name="No clusters yet")).to_be_visible()
