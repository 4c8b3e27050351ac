"""The log that Horovod's autotuner writes, which here lists the buckets."""

import csv
import os
from collections.abc import Sequence
from typing import NamedTuple

from halay._errors import notice
from halay._runtime import current

_LOG_VARIABLE = "HOROVOD_AUTOTUNE_LOG"


class LoggedBucket(NamedTuple):
    size: int
    gradients: Sequence[str]


# For each file, the plans that this process has written to it.
_logged: dict[str, list[Sequence[LoggedBucket]]] = {}


def log_plan(buckets: Sequence[LoggedBucket]) -> None:
    """Rank 0 writes each different plan once."""
    path = os.environ.get(_LOG_VARIABLE)
    if not path or current.require_session().placement.rank != 0 or buckets in _logged.get(path, ()):
        return
    plans = _logged.setdefault(path, [])
    plans.append(buckets)
    rows = [(len(plans), number, size, " ".join(names)) for number, (size, names) in enumerate(buckets, 1)]
    try:
        with open(path, "w" if len(plans) == 1 else "a", newline="", encoding="utf-8") as file:
            header = [("plan", "bucket", "bytes", "gradients")] * (len(plans) == 1)
            csv.writer(file, lineterminator="\n").writerows([*header, *rows])
    except OSError as error:
        if len(plans) == 1:
            notice(f"cannot write {_LOG_VARIABLE}, so the job goes on without it: {error}")
