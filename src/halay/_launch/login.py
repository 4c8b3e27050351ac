"""From a shell on some host to a running agent, and what to tell the user when that fails.

The login shell may be csh or fish, so it gets only `LOGIN_COMMAND`, which means the same in all. The script goes to
that shell's standard input. It ends in a greeting, which may come after any amount of banners.
"""

import json
import os
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halay._version import VERSION

SHELL = "/bin/sh"
LOGIN_COMMAND = f"exec {SHELL}"
_GREETING = "halay-agent-greets "
_QUOTED_LINES = 5
# What Python needs in order to start, to find the same packages, and to cache them where the user wants.
_PYTHON_VARIABLES = re.compile(r"LD_LIBRARY_PATH|PYTHON(HOME|PATH|USERBASE|NOUSERSITE|DONTWRITEBYTECODE|PYCACHEPREFIX)")
# Any Python can run this, so a wrong one is told apart from a missing one. The launcher's own copy of Halay comes
# last in the path: it serves where the launcher itself was not started from an installed one.
_BOOTSTRAP = f"""
import sys
sys.path[:] = [folder for folder in sys.path if folder] + sys.argv[1:2]
import json, os
found = dict(python="%d.%d" % sys.version_info[:2])
try:
    from halay._version import VERSION
    found["halay"] = VERSION
    main = __import__(sys.argv[2], fromlist=["main"]).main
except Exception as error:
    found["error"], main = str(error), sys.exit
sys.stdout.flush()
os.write(1, ("\\n{_GREETING}%s\\n" % json.dumps(found)).encode())
main()
"""


def agent_script(
    python: str, folder: str, environment: Mapping[str, str], module: str = "halay._launch.guardian"
) -> bytes:
    """It runs `main()` of `module`. Send nothing after it until the greeting has come: a shell reads ahead."""
    start = shlex.join([python, "-c", _BOOTSTRAP, str(Path(__file__).parents[2]), module])
    lines = [
        *(
            f"export {name}={shlex.quote(environment[name])}"
            for name in filter(_PYTHON_VARIABLES.fullmatch, environment)
        ),
        f"cd {shlex.quote(folder)} 2>/dev/null",  # The agent reports a missing folder.
        f"if [ -x {shlex.quote(python)} ]; then exec {start}; else echo; echo '{_GREETING}{{}}'; exit; fi",
    ]
    return os.fsencode("\n".join(lines) + "\n")


def split_greeting(output: bytes) -> tuple[dict[str, Any], bytes] | None:
    """The greeting and the bytes after it, once it is whole."""
    greeting, ended, rest = output.partition(f"\n{_GREETING}".encode())[2].partition(b"\n")
    return (json.loads(greeting), rest) if ended else None


def judge_greeting(host: str, python: str, greeting: Mapping[str, Any]) -> str | None:
    """Why this host cannot take part, if it cannot."""
    ours = f"{sys.version_info.major}.{sys.version_info.minor}"
    if "python" not in greeting:
        return (
            f"{host} has no {python}. Every host needs the launcher's Python at the same path: "
            "install it there, or keep the environment on a shared file system."
        )
    if greeting["python"] != ours:
        return (
            f"{python} is Python {greeting['python']} on {host}, but {ours} here. "
            "Install the same version on every host."
        )
    install = f"Install it there from the same checkout or wheel as here, with `{python} -m pip install PATH`."
    if greeting.get("halay", VERSION) != VERSION:
        return f"{host} has Halay {greeting['halay']}, but this machine has {VERSION}. {install}"
    if "error" in greeting:
        return f"Halay is not installed on {host} ({greeting['error']}). {install}"
    return None


def quote_errors(errors: str) -> str:
    """The end of a client's error output, to follow a sentence."""
    lines = [line.rstrip() for line in errors.splitlines() if line.strip()]
    return "".join(f"\n    {line}" for line in lines[-_QUOTED_LINES:])
