"""What an agent checks on its host before any rank of the job starts."""

import errno
import os
import re
from collections.abc import Mapping, Sequence

from halay._launch.blame import Failure

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_SHELLS = ("sh", "bash", "dash", "zsh")
_SHARE = "Copy it to the same path on every host, or use a shared file system."


def enter_folder(host: str, folder: str) -> Failure | None:
    try:
        os.chdir(folder)
    except OSError as error:
        advice = "Ranks run in the launcher's folder. Create it there, or launch from one that every host has."
        return Failure(1, f"cannot enter {folder} on {host}: {error.strerror}. {advice}")
    return None


def check_command(host: str, command: Sequence[str], environment: Mapping[str, str]) -> Failure | None:
    """The exit codes are those that a shell or Python would have given."""
    import shutil  # A job on this machine alone starts sooner without it.

    program = command[0]
    if not shutil.which(program, path=os.pathsep.join(os.get_exec_path(environment))):
        number = errno.EACCES if os.sep in program and os.path.exists(program) else errno.ENOENT
        return cannot_run(OSError(number, os.strerror(number), program), program, host)
    script = script_of(command)
    if script and not os.path.exists(script):
        return Failure(2, f"{host} has no {os.path.abspath(script)}. {_SHARE}")
    return None


def is_python(program: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(program)))


def script_of(command: Sequence[str]) -> str | None:
    """The file that an interpreter is told to run, where there is no doubt about it."""
    runs_python = is_python(command[0])
    if not runs_python and os.path.basename(command[0]) not in _SHELLS:
        return None
    words = iter(command[1:])
    for word in words:
        if not word.startswith(("-", "+")):
            return word if runs_python or os.sep in word or word.endswith(".sh") else None
        if runs_python and word in ("-W", "-X"):
            next(words, None)
        elif runs_python and word == "-m" and next(words, None) == "halay._auto":
            next(words, None)  # Its mode, which the script follows.
        elif not re.fullmatch(r"-([bBdEiIOPqsSuv]+|[WX].+)" if runs_python else r"-[elux]+", word):
            return None
    return None


def cannot_run(error: OSError, program: str, host: str | None) -> Failure:
    if error.errno == errno.EMFILE:
        advice = "A host needs a few for each of its ranks. Have the hard limit raised, which `ulimit -Hn` shows."
    elif error.filename is None:
        advice = "The machine may not have room for this many ranks."
    elif program.endswith(".py") and os.path.isfile(program):
        advice = f"Put the interpreter before a script: python {program}"
    elif " " in program:
        advice = "Give the program and its arguments as separate words, with no quotes around them all."
    elif error.errno != errno.ENOENT:
        advice = "It must be an executable program, or an executable script with a #! line."
    elif host and not os.path.exists(program):
        advice = "Check its spelling and the PATH, and that every host has it at the same path."
    else:
        advice = "Check its spelling, the PATH, and the interpreter on its #! line if it is a script."
    where = f" on {host}" if host else ""
    code = 127 if error.errno == errno.ENOENT else 126
    return Failure(code, f"cannot run {program!r}{where}: {error.strerror}. {advice}")
