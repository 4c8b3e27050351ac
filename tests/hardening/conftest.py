import contextlib
import subprocess
from pathlib import Path

import pytest

from tests.requirements import require_command


class Disk:
    """A file system of 2 MiB. Commands after `prefix` have it at `path`, and this process at `view`."""

    def __init__(self, path, holder):
        self.path, self.view = path, Path(f"/proc/{holder.pid}/root{path}")
        self.prefix = ["nsenter", f"--target={holder.pid}", "--mount"]

    def fill(self):
        with (self.view / "filler").open("ab", buffering=0) as file, contextlib.suppress(OSError):
            while file.write(bytes(4096)):
                pass

    def make_room(self):
        (self.view / "filler").unlink()

    def contents(self, pattern):
        return {path: path.read_bytes() for path in self.view.rglob(pattern)}


@pytest.fixture
def disk(tmp_path):
    require_command(["unshare", "--mount", "true"], "mounting a small disk needs root")
    (path := tmp_path / "disk").mkdir()
    command = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs -o size=2m small "$0"; echo; cat', path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield Disk(path, holder)
