"""TensorFlow, JAX and Keras in jobs whose workers join and die."""

import os
import re
import shutil
import sys

import numpy as np
import pytest

from tests.elastic import framework_trainer as trainer
from tests.elastic.jobs import HostList, elastic_job
from tests.keras.flavours import ALL, environment
from tests.pool import ROOT

pytestmark = pytest.mark.slow
each_framework = pytest.mark.parametrize(
    ("framework", "flavour"), [("tensorflow", "tensorflow"), ("jax", "jax"), *(("keras", name) for name in ALL)]
)


@each_framework
def test_a_newcomer_finishes_what_a_killed_worker_began(tmp_path, framework, flavour):
    hosts, variables = HostList(tmp_path, "localhost:1"), os.environ | environment(flavour)
    flags = ["-np", 1, "--max-np", 2, *hosts.flags, "--checkpoint-dir", tmp_path / "checkpoints"]
    command = [sys.executable, trainer.__file__, framework, tmp_path]
    with elastic_job(*flags, *command, env=variables) as job:
        job.event(event="started")
        hosts.set("localhost:2")
        job.event(step=0)
        job.event(event="started", worker=1)
        job.event(size=2)
        done = job.event(event="done", worker=1)
        assert job.wait() == 0, job.output
    np.testing.assert_allclose(done["weights"], trainer.reference(), atol=1e-5)
    steps = [(event["step"], event["size"]) for event in job.matching(worker=1) if "step" in event]
    together = [(step, 2) for step in range(trainer.JOIN_STEP + 1, trainer.KILL_STEP + 1)]
    assert steps[: len(together)] == together and [step for step, _ in steps[len(together) :]] == [10, 11]
    if flavour == "tf_keras":  # Its fit() refuses epochs=0.
        return
    with elastic_job("-np", 1, *flags[-2:], *command, env=variables) as again:
        again.event(event="started")
        assert again.event(event="done")["weights"] == done["weights"]
        assert again.wait() == 0 and not any("step" in event for event in again.events), again.output


@each_framework
def test_version_1_stays_readable(tmp_path, framework, flavour):
    """Each fixture was left by two ranks that were killed in the middle of training."""
    name = f"keras_{flavour}" if framework == "keras" else framework
    folder = shutil.copytree(ROOT / "tests/elastic/fixtures" / name, tmp_path / "checkpoints")
    command = [sys.executable, trainer.__file__, framework, tmp_path, "calm"]
    with elastic_job("-np", 1, "--checkpoint-dir", folder, *command, env=os.environ | environment(flavour)) as job:
        done = job.event(event="done")
        assert job.wait() == 0, job.output
    assert min(event["step"] for event in job.events if "step" in event) >= 4
    np.testing.assert_allclose(done["weights"], trainer.reference(), atol=1e-5)


def test_the_example_outlives_a_worker():
    command = [sys.executable, ROOT / "examples/keras_elastic.py"]
    with elastic_job(
        "-np", 2, "--min-np", 1, "-H", "localhost:2", *command, env=os.environ | environment("jax")
    ) as job:
        pid = int(job.wait_for(r"\[1\]<stdout>:Process (\d+) trains")[1])
        job.wait_for("Epoch 2/")
        os.kill(pid, 9)
        assert job.wait() == 0, job.output
    assert "as rank 0 of 1" in job.output and float(re.search(r"Test accuracy: ([\d.]+)", job.output)[1]) > 0.85
