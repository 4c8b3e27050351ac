"""The variables that ranks start with."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

CALL_VARIABLE = "HALAY_CALL_DESCRIPTORS"
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")


def inherited_environment() -> dict[str, str]:
    """This process's environment, without the LC_CTYPE that Python adds when it starts in the C locale."""
    environment = dict(os.environ)
    if environment.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
        with contextlib.suppress(OSError):
            at_start = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
            del environment["LC_CTYPE"]
            for entry in at_start:
                if entry.startswith("LC_CTYPE="):
                    environment["LC_CTYPE"] = entry.partition("=")[2]
    return environment


def thread_limits(environment: Mapping[str, str], cores: int, ranks: int) -> dict[str, str]:
    """The variables that give each rank its share of the cores, and overrule nothing that the user set."""
    share = str(max(1, cores // ranks))
    if environment.get("OMP_NUM_THREADS"):
        return {}
    if any(map(environment.get, _THREAD_VARIABLES)):
        # A library prefers its own variable to this one, so the user's count stands where it applies.
        return {"OMP_NUM_THREADS": share}
    return dict.fromkeys(_THREAD_VARIABLES, share)
