"""`check_image.py module:torch program:sshd ...` prints `missing NEED` for each that is not there, and then fails."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys


def has(need: str) -> bool:
    kind, _, name = need.partition(":")
    if kind == "module":  # Importing a framework would take seconds.
        return importlib.util.find_spec(name) is not None
    return shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin") is not None


if __name__ == "__main__":
    missing = [need for need in sys.argv[1:] if not has(need)]
    print("".join(f"missing {need}\n" for need in missing), end="")
    sys.exit(3 if missing else 0)
