"""A Python block that begins with `# NAME.py` is a whole script. The block after it has its command and its output."""

import itertools
import os
import re
import subprocess
import sys

import pytest

from tests.docs.pages import PAGES
from tests.launch.drivers import environment_inside, require_modules
from tests.launch.jobs import clean_environment
from tests.on_spark.conftest import spark_environment
from tests.requirements import require_programs


def find_scripts():
    for page in PAGES.values():
        for block, following in itertools.pairwise([*page.blocks(), None]):
            if block.language == "python" and (named := re.match(r"# (\w+\.py)\n", block.text)):
                yield named[1], (block, following)


SCRIPTS = dict(find_scripts())
ON_A_CLUSTER = ("on_ray.py", "on_spark.py")
DRY_RUNS = [block for page in PAGES.values() for block in page.blocks("console") if "--dry-run" in block.text]


def check_transcript(block, folder, environment, prefix=()):
    """The ranks' lines come in any order."""
    command, *expected = block.text.splitlines()
    assert command.startswith("$ ")
    environment = environment | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 300}
    finished = subprocess.run([*prefix, "sh", "-c", command[2:]], cwd=folder, env=environment, **options)
    assert finished.returncode == 0, finished.stderr
    assert sorted(finished.stdout.splitlines()) == sorted(expected), finished.stderr


def check_script(name, folder, environment, prefix=()):
    script, transcript = SCRIPTS[name]
    (folder / name).write_text(script.text)
    check_transcript(transcript, folder, environment, prefix)


@pytest.mark.parametrize("name", PAGES)
def test_blocks_name_their_language_and_python_compiles(name):
    assert [block.place for block in PAGES[name].blocks("")] == []
    for block in PAGES[name].blocks("python"):
        compile(block.text, block.place, "exec")
    for block in PAGES[name].blocks("sh"):
        assert subprocess.run(["bash", "-n"], input=block.text, text=True).returncode == 0, block.place


def test_no_two_scripts_have_one_name():
    assert [name for name, _ in find_scripts()] == list(SCRIPTS)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * ("import torch" in script.text))
        for name, (script, _) in SCRIPTS.items()
        if name not in ON_A_CLUSTER
    ],
)
def test_a_script_prints_what_the_manual_shows(name, tmp_path):
    check_script(name, tmp_path, clean_environment(CUDA_VISIBLE_DEVICES=""))


@pytest.mark.parametrize("block", DRY_RUNS, ids=lambda block: block.place)
def test_a_dry_run_prints_what_the_manual_shows(block, tmp_path):
    check_transcript(block, tmp_path, clean_environment())


@pytest.mark.slow
def test_the_script_for_ray(cluster, tmp_path):
    require_modules("ray")
    environment = environment_inside(RAY_USAGE_STATS_ENABLED="0", RAY_memory_monitor_refresh_ms="0")
    check_script("on_ray.py", tmp_path, environment, cluster.prefix("node1"))


@pytest.mark.slow
def test_the_script_for_spark(cluster, tmp_path):
    require_modules("pyspark")
    require_programs("java")
    check_script("on_spark.py", tmp_path, spark_environment(cluster, None), cluster.prefix())
