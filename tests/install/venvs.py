"""Clean virtual environments outside the checkout, filled by pip as a user's are."""

import os
import subprocess
import sys
from pathlib import Path

from tests.launch.jobs import clean_environment
from tests.pool import ROOT
from tests.requirements import require_programs

JOBS = Path(__file__).with_name("jobs")


def attempt(*command, **options):
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=1200, **options)


def output(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Venv:
    """It has nothing that was not asked for, not even pip or setuptools, unless conda-forge's packages make it."""

    def __init__(self, folder, *requirements, from_conda=()):
        self.folder, self.python = folder, folder / "venv/bin/python"
        if from_conda:
            require_programs("micromamba")
            create = ["micromamba", "create", "--yes", "--quiet", "--no-pyc", "--channel", "conda-forge"]
            output(*create, "--prefix", folder / "venv", "pip", *from_conda)
            pip = [self.python, "-m", "pip"]
        else:
            output(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
            pip = [sys.executable, "-m", "pip", "--python", self.python]
        output(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", *requirements, cwd=folder)
        self.environment = clean_environment(PATH=f"{self.python.parent}:{os.environ['PATH']}", HOME=str(folder))
        for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "KERAS_BACKEND"):
            self.environment.pop(name, None)

    def attempt(self, *command):
        return attempt(*command, env=self.environment, cwd=self.folder)

    def output(self, *command):
        return output(*command, env=self.environment, cwd=self.folder)

    def check_job(self, script, *flags, prefix=(), hosts=1):
        said = self.output(*prefix, "horovodrun", "-np", "2", *flags, self.python, JOBS / script)
        assert said.count(f"right on {hosts}\n") == 2, said
