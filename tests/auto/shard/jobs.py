"""Runs the scripts of this folder by themselves and with --shard, and compares what they have saved."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.launch.jobs import clean_environment, started

SCRIPTS = Path(__file__).with_name("scripts")
_SECONDS = 600
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 2e-2}


def command(script, *arguments):
    return [sys.executable, str(SCRIPTS / f"{script}.py"), *map(str, arguments)]


def run(words, ranks=None, check=True, **options):
    """With no `ranks`, it is the plain script. `ranks` may be flags that name hosts."""
    flags = ["-np", str(ranks)] if isinstance(ranks, int) else ranks
    arguments, options = (words, {"launcher": []}) if ranks is None else (["--shard", *flags, *words], options)
    with started(*arguments, env=clean_environment(OMP_NUM_THREADS="1"), text=True, **options) as job:
        stdout, stderr = job.communicate(timeout=_SECONDS)
    assert not (check and job.returncode), stderr
    return subprocess.CompletedProcess(arguments, job.returncode, stdout, stderr)


def cases_of(script):
    lines = (SCRIPTS / f"{script}.py").read_text().split("@case\ndef ")[1:]
    return [line.partition("(")[0] for line in lines]


def assert_same(case, folder, plain_folder, ranks):
    """This process loads both files with the safe loader, so neither can name anything of Halay's."""
    assert_close(torch.load(folder / f"{case}.pt"), torch.load(plain_folder / f"{case}.pt"), case)
    shares = json.loads((folder / f"{case}.json").read_text())
    assert shares
    assert shares == pytest.approx([1 / ranks] * len(shares), abs=1e-3)


def assert_close(got, expected, where):
    assert type(got) is type(expected), where
    if isinstance(expected, dict):
        assert got.keys() == expected.keys(), where
        for key in expected:
            assert_close(got[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(got, expected, strict=True)):
            assert_close(*pair, f"{where}[{index}]")
    elif isinstance(expected, torch.Tensor):
        tolerance = _TOLERANCES.get(expected.dtype, 0)
        scale = float(expected.detach().abs().max()) if tolerance else 0
        torch.testing.assert_close(got, expected, rtol=0, atol=tolerance * max(scale, 0.1), msg=f"{where}: {{}}".format)
    else:
        assert got == (pytest.approx(expected, rel=1e-9) if isinstance(expected, float) else expected), where
