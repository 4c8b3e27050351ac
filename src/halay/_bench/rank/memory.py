"""The most memory that this process has taken since some moment."""

import contextlib
import re
from pathlib import Path


class PeakMemory:
    def __init__(self) -> None:
        with contextlib.suppress(OSError):  # an earlier peak then counts too, which errs on the high side
            Path("/proc/self/clear_refs").write_text("5")
        self._private = _read("status")["RssAnon"]

    def taken(self) -> int:
        """In bytes. A page of shared memory is divided among its users, so that the ranks' figures add up."""
        status = _read("status")
        private = status["VmHWM"] - status["RssFile"] - status["RssShmem"] - self._private
        return max(0, private) + _read("smaps_rollup").get("Pss_Shmem", status["RssShmem"])


def _read(name: str) -> dict[str, int]:
    fields = re.findall(r"^(\w+):\s+(\d+) kB", Path("/proc/self", name).read_text(), re.MULTILINE)
    return {field: int(kibibytes) << 10 for field, kibibytes in fields}
