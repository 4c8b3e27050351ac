"""Runs plain scripts by themselves and under `halay run`, and compares what they computed."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.launch.jobs import HALAY_RUN, clean_environment, started

SCRIPTS = Path(__file__).parent / "scripts"
KERAS_SCRIPTS = Path(__file__).parents[1] / "keras" / "scripts"


class Outcome(NamedTuple):
    values: dict[str, list]
    # For each script, the number of rows in each pass that rank 0 made through its model.
    rows: dict[str, list[int]]
    output: str


def command(targets):
    return [sys.executable, str(SCRIPTS / "several.py"), *map(str, targets)]


def parse(output):
    results = [json.loads(line.partition("RESULT ")[2]) for line in output.splitlines() if "RESULT " in line]
    rest = "\n".join(line for line in output.splitlines() if "RESULT " not in line)
    return Outcome({name: values for name, values, _ in results}, {name: rows for name, _, rows in results}, rest)


def run(targets, ranks=None, flag="--auto", cwd=None, status=0, prefix=(), **variables):
    """With no `ranks`, it is the plain script. `ranks` may be flags that name hosts."""
    flags = [] if ranks is None else [flag, *(["-np", str(ranks)] if isinstance(ranks, int) else ranks)]
    environment = clean_environment(**{"KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "2", **variables})
    launcher = [] if ranks is None else [*prefix, *HALAY_RUN]
    with started(*flags, *command(targets), launcher=launcher, env=environment, cwd=cwd, text=True) as job:
        outcome = parse("\n".join(job.communicate(timeout=900)))
    assert job.returncode == status, outcome.output
    return outcome


def functions(script, *names):
    return [f"{SCRIPTS / script}.py:{name}" for name in names]


def name_of(target):
    return Path(target).name


def assert_equal(plain, distributed, name):
    for index, (expected, found) in enumerate(zip(plain.values[name], distributed.values[name], strict=True)):
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(found, expected, rtol=2e-4, atol=2e-5, err_msg=f"{name}, value {index}")


def assert_divided(plain, distributed, name, ranks):
    """Rank 0 made the plain script's passes with its share of the rows, but for one that builds the model."""
    shares = [-(-rows // ranks) for rows in plain.rows[name] if rows > 20]
    found = [rows for rows in distributed.rows[name] if rows > 7]  # A check has at most seven.
    assert len(shares) > 3
    assert found[-len(shares) + 1 :] == shares[1:], distributed.output


def compare(targets, ranks, undivided=(), **options):
    """Every script equals its plain run. Those in `undivided` run last, and may leave rank 0 alone."""
    plain_options = {name: value for name, value in options.items() if name not in ("flag", "prefix")}
    plain, distributed = run([*targets, *undivided], **plain_options), run([*targets, *undivided], ranks, **options)
    for target in (*targets, *undivided):
        assert_equal(plain, distributed, name_of(target))
    for target in targets:
        assert_divided(plain, distributed, name_of(target), ranks if isinstance(ranks, int) else 3)
    return plain, distributed
