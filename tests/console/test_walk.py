"""From an empty console to a training run in JupyterLab's terminal, in a real browser."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
from playwright.sync_api import expect

from tests.console.browser import button, cluster_state, field
from tests.rig.cluster import wait_until


def train_alone(samples):
    """What train.py does, in one process and on all samples."""
    inputs, targets, weights = samples[:, :-1], samples[:, -1], np.zeros(samples.shape[1] - 1)
    for _ in range(10):
        weights -= 0.05 * 2 * inputs.T @ (inputs @ weights - targets) / len(samples)
    return weights


def wait_in(page, condition, what):
    """Playwright delivers events only while it is being called."""
    return wait_until(lambda: page.wait_for_timeout(100) or condition(), what, 180)


def test_the_whole_walk(console, page):
    samples = np.random.default_rng(0).normal(size=(64, 5))
    np.save(console.storage / "samples.npy", samples)
    shutil.copy(Path(__file__).with_name("train.py"), console.storage)

    page.goto(console.link)
    page.get_by_role("link", name="Create your first cluster").click()
    assert console.token not in page.url
    page.get_by_role("radio", name="Horovod").check()
    field(page, "Name").fill("tthvd")
    field(page, "Nodes").fill("2")
    expect(field(page, "Image").locator("option")).to_have_text(["current"])
    button(page, "Add image").click()
    field(page, "Image name").fill("mine")
    field(page, "Location").fill(sys.prefix)
    button(page, "Add to catalogue").click()
    expect(field(page, "Image")).to_have_value("mine")
    field(page, "GPUs").fill("999")
    field(page, "Shared memory").fill("512M")
    field(page, "Folder").fill(str(console.storage))
    button(page, "Create cluster").click()
    expect(field(page, "GPUs")).to_have_accessible_description(re.compile("needs 1998 GPUs"))
    expect(field(page, "GPUs")).to_be_focused()
    field(page, "GPUs").fill("0")  # All else is still as it was typed.
    page.keyboard.press("Enter")

    expect(cluster_state(page)).to_have_text("Running")
    expect(page.get_by_role("region", name="Hostfile")).to_have_text("tthvd-0 slots=1\ntthvd-1 slots=1")
    expect(page.get_by_role("region", name="Details")).to_contain_text("512 MiB of shared memory")
    command = "horovodrun -np 2 --hostfile /etc/mpi/hostfile python train.py"
    expect(field(page, "Command")).to_have_value(command)

    with page.expect_popup() as popup:
        button(page, "Open JupyterLab").click()
    lab, screen = popup.value, []

    def read_terminal(socket):
        if "/terminals/" in socket.url:
            socket.on("framereceived", lambda frame: screen.extend(map(str, json.loads(frame)[1:])))

    lab.on("websocket", read_terminal)
    lab.locator(".jp-LauncherCard", has_text="Terminal").click()
    wait_in(lab, lambda: "tthvd-0" in "".join(screen), "the terminal's prompt")
    lab.locator(".jp-Terminal").click()
    lab.keyboard.type(f"{command}; echo code=$?.\n")
    code = wait_in(lab, lambda: re.search(r"code=(\d+)\.", "".join(screen)), "the training run")
    assert code[1] == "0", "".join(screen)
    lab.close()

    ranks = [json.loads((console.storage / f"rank{rank}.json").read_text()) for rank in range(2)]
    assert [rank["host"] for rank in ranks] == ["tthvd-0", "tthvd-1"]
    assert [rank["rows"] for rank in ranks] == [list(range(0, 64, 2)), list(range(1, 64, 2))]
    for rank in ranks:
        np.testing.assert_allclose(rank["weights"], train_alone(samples), rtol=1e-12)
    assert not np.allclose(train_alone(samples[::2]), train_alone(samples))

    button(page, "Delete").click()
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("home folder go.*Mounted storage stays"))
    button(page, "Delete cluster").click()
    expect(page.get_by_role("heading", name="No clusters yet")).to_be_visible()
    assert (console.storage / "rank0.json").exists() and not list((console.home / "clusters").iterdir())
    wait_until(lambda: not console.processes("tthvd"), "the cluster's processes and the tunnel to end")
