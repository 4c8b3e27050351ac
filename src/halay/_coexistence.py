"""Detects the old `horovod` distribution, whose files collide with Halay's `horovod` package."""

import os
import sys

from halay._errors import notice


def warn_if_horovod_is_installed() -> None:
    # Plain listings: importlib.metadata would add tens of milliseconds to every start.
    for folder in sys.path:
        try:
            entries = os.listdir(folder or ".")
        except OSError:
            continue
        for entry in entries:
            if entry.lower().startswith("horovod-") and entry.endswith((".dist-info", ".egg-info", ".egg")):
                notice(
                    f"the old horovod distribution is installed beside Halay ({os.path.join(folder, entry)}), "
                    "and both own `import horovod` and `horovodrun`. Run `pip uninstall -y horovod halay`, "
                    "then install Halay again."
                )
                return
