"""Runs scripts through the driver, by themselves and with --auto."""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from tests.launch.jobs import HALAY_RUN, clean_environment, output_of

DRIVER = Path(__file__).with_name("driver.py")
SCRIPTS = Path(__file__).with_name("scripts")
DEADLINE_SECONDS = 600


class Ran(NamedTuple):
    results: dict
    work: list[dict]  # By rank, and then by script.
    errors: str


def launch(command, folder):
    finished = subprocess.run(
        command,
        cwd=folder,
        env=clean_environment(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES=""),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=DEADLINE_SECONDS,
    )
    assert finished.returncode == 0, finished.stderr
    return finished


def drive(folder, names, size=None, launcher=(*HALAY_RUN, "--auto")):
    """Without a size, in a plain process."""
    folder.mkdir(exist_ok=True)
    command = [sys.executable, DRIVER, "results.pt", *(SCRIPTS / f"{name}.py" for name in names)]
    finished = launch([*launcher, "-np", str(size), "--output-filename", "out", *command] if size else command, folder)
    outputs = [finished.stdout.encode().splitlines()]
    outputs += [output_of(rank, (folder / f"out/rank.{rank}/stdout").read_bytes()) for rank in range(1, size or 1)]
    work = [{line.split()[1].decode(): int(line.split()[2]) for line in lines} for lines in outputs]
    return Ran(torch.load(folder / "results.pt"), work, finished.stderr)
