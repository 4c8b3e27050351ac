"""The variables are those of docs/variables.md, no more and no fewer."""

import os
import re

from halay._config import Placement
from halay._launch.flags import FLAGS, OTHER_VARIABLES, why_variable_is_ignored
from tests.launch.jobs import run
from tests.pool import ROOT
from tests.surface import pages

# They pass between Halay's own processes. A new variable goes either here or into the page.
PRIVATE = {
    f"HALAY_{name}"
    for name in (
        *("BENCH_SECRET", "CALL_DESCRIPTORS", "CHOSEN", "CLAIM", "COLLECTED", "COLLECTOR", "JOB", "MPI_PLAN"),
        *("RAY_JOB", "RENDEZVOUS", "SPARK_GPUS"),
    )
}


def listed_under(title):
    return {name for row in pages.rows(pages.section("variables.md", title)) for name in pages.spans(row[0])}


def test_every_variable_in_the_source():
    sources = [*(ROOT / "src").rglob("*.py"), *(ROOT / "native").glob("*.c")]
    found = {name for path in sources for name in re.findall(r"\b(?:HALAY|HOROVOD)_[A-Z][\w*]*", path.read_text())}
    listed = {name for name in listed_under("Environment variables") if name.startswith(("HALAY_", "HOROVOD_"))}
    assert found | Placement().as_environment().keys() == listed | PRIVATE


def test_those_that_have_a_flag():
    keys = {name: flag.key for flag in FLAGS.values() for name in f"{flag.names} {flag.off}".split()}
    rows = [row for row in pages.rows(pages.section("variables.md", "Settings")) if row[1].startswith("`--")]
    listed = {variable.strip("`"): keys[flag.strip("`")] for variable, flag, _ in rows}
    assert {flag.variable: flag.key for flag in FLAGS.values() if flag.variable and not flag.ignored} == listed


def test_those_without_effect():
    known = {flag.variable for flag in FLAGS.values() if flag.variable} | {*" ".join(OTHER_VARIABLES.values()).split()}
    always_on = {"HOROVOD_DYNAMIC_PROCESS_SETS", "HOROVOD_ENABLE_XLA_OPS"}
    assert set(filter(why_variable_is_ignored, known)) | always_on == listed_under("Without effect")


def test_what_a_rank_gets():
    given = {name: value for name, value in os.environ.items() if name in ("PATH", "HOME", "PYTHONPATH")}
    lines = run("-np", "1", "env", env=given).stdout.decode().splitlines()
    added = {line.removeprefix("[0]<stdout>:").partition("=")[0] for line in lines} - given.keys()
    assert added - PRIVATE == listed_under("What a rank gets") - listed_under("In some jobs") | {"HALAY_SECRET"}
