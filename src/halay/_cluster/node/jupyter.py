"""`jupyter.py RUNTIME LOGIN` starts JupyterLab unless it runs, and prints its socket and token as JSON."""

from __future__ import annotations

import fcntl
import importlib.util
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

_START_SECONDS = 90
# With `-m`, a user's file such as random.py would replace Python's own. An image's Python may be too old for `-P`.
_RUN = """
import sys
sys.path = list(filter(None, sys.path))
import runpy
runpy.run_module("jupyterlab", run_name="__main__", alter_sys=True)
"""


def is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


def start(folder: Path, login: str) -> None:
    (folder / "socket").unlink(missing_ok=True)
    (folder / "token").write_text(secrets.token_hex(24))
    server = {
        "sock": str(folder / "socket"),
        "allow_root": True,
        # The browser's Host header names the console's machine. Every request needs the token all the same.
        "allow_remote_access": True,
        # A login shell would replace the image's PATH.
        "terminado_settings": {"shell_command": ["/bin/sh", login]},
    }
    lab = {
        "open_browser": False,
        "news_url": None,
        "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "extension_manager": "readonly",
    }
    (folder / "config.json").write_text(json.dumps({"ServerApp": server, "LabApp": lab}))
    # A command line would show the token to every user of the machine.
    variables = {**os.environ, "JUPYTER_TOKEN_FILE": str(folder / "token"), "JUPYTER_RUNTIME_DIR": str(folder)}
    variables.pop("JUPYTER_TOKEN", None)  # An image's own would win over the file.
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-c", _RUN, f"--config={folder / 'config.json'}"],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    deadline = time.monotonic() + _START_SECONDS
    while not is_listening(folder / "socket"):
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            sys.exit(f"JupyterLab did not start:\n{(folder / 'log').read_text(errors='replace')[-1500:]}")
        time.sleep(0.05)


def main(runtime: str, login: str) -> dict[str, str]:
    if importlib.util.find_spec("jupyterlab") is None:
        return {"refusal": "The cluster's image has no JupyterLab. Run `pip install jupyterlab` in it."}
    folder = Path(runtime, "jupyter")
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_listening(folder / "socket"):
            start(folder, login)
        return {"socket": str(folder / "socket"), "token": (folder / "token").read_text()}


if __name__ == "__main__":
    print("\n" + json.dumps(main(*sys.argv[1:])))
