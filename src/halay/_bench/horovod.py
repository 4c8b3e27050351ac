"""Finds real Horovod in an environment of its own. It cannot share Halay's, which has its name."""

import subprocess
from pathlib import Path
from typing import NamedTuple

from halay._bench import mpi

HOW_TO_GET = (
    'Run: micromamba create -p FOLDER -c conda-forge "horovod=0.28.1=cpu_mpi_mpich*" "numpy<2" "pytorch=2.1.*=cpu*", '
    "and add --horovod FOLDER/bin/python"
)
# Halay's own `horovod` package has no such record, and so is never taken for the peer.
_VERSIONS = "from importlib.metadata import version as v; print(v('horovod') + ', torch ' + v('torch'))"
_SECONDS_TO_ANSWER = 60


class NoHorovod(Exception):
    pass


class Horovod(NamedTuple):
    version: str
    launcher: tuple[str, ...]
    environment: dict[str, str]


def find_horovod(python: str | None, ranks: int, crowded: bool) -> Horovod:
    if python is None:
        raise NoHorovod("it needs an environment of its own.")
    command = [python, "-I", "-c", _VERSIONS]
    try:
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_SECONDS_TO_ANSWER
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoHorovod(f"{python} can't be run ({error}).") from None
    if answer.returncode:
        raise NoHorovod(f"{python} lacks Horovod or PyTorch.")
    version, folder = answer.stdout.strip(), Path(python).parent
    for installation in mpi.find_installations([folder]):
        launcher, environment = mpi.settings(installation, ranks, crowded)
        return Horovod(f"{version}, {installation.name}", launcher, mpi.with_usual_malloc(environment))
    return Horovod(version, (str(folder / "horovodrun"), "-np", str(ranks)), {})
