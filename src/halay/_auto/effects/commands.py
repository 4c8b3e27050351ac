"""Commands that the script starts run once. Those of a library, such as a compiler, are its own rank's."""

import os
import re
import subprocess
import weakref
from collections.abc import Callable
from typing import Any

from halay._auto.effects import callers, names, single
from halay._auto.effects.originals import directly, replace
from halay._auto.effects.streams import SharedStream
from halay._auto.lockstep import lockstep

# Two of these at once would spoil each other's files, whoever starts them.
_FILE_TOOLS = frozenset(
    "wget curl aria2c gdown kaggle gsutil aws rsync scp unzip tar gunzip bunzip2 unxz unrar 7z cp mv rm mkdir".split()  # noqa: SIM905
)
_DESTINATION_OPTIONS = ("-o", "-O", "-P", "-d", "-C", "--output", "--output-document", "--directory-prefix", "mkdir")

# The processes that the ranks have started together, and whether this rank's is real.
_started: "weakref.WeakKeyDictionary[subprocess.Popen[Any], bool]" = weakref.WeakKeyDictionary()


def install() -> None:
    replace(os, "system", _system)
    replace(subprocess.Popen, "__init__", _start)
    for name in ("wait", "poll", "communicate", "send_signal"):
        replace(subprocess.Popen, name, _follow)
    for name in ("kill", "killpg", "getpgid"):
        replace(os, name, _by_process_id)


def _words(command: Any) -> list[str]:
    parts = [command] if names.is_path(command) else command
    text = " ".join(os.fsdecode(part) for part in parts if names.is_path(part))
    return re.findall(r"""[^\s;&|<>()='"]+""", text)


def _uses_file_tool(words: list[str]) -> bool:
    return any(os.path.basename(word) in _FILE_TOOLS for word in words)


def _only_prints(words: list[str]) -> bool:
    """It is most likely so for a command whose output is read: `nvidia-smi`, `curl URL`, `aws s3 cp URL -`."""
    if words[:1] == ["curl"]:
        return not any(re.fullmatch(r"-[a-zA-Z]*[oO]|--output|--remote-name", word) for word in words)
    return not _uses_file_tool(words) or "-" in words or words[:2] == ["gsutil", "cat"]


def _is_single(words: list[str]) -> bool:
    if single.is_own_business():
        return False
    if callers.calling_library():
        return _uses_file_tool(words[:1])
    # A thread or a worker may need what another kind of command makes, as when it decodes a sample.
    return lockstep.can_meet or _uses_file_tool(words)


def _destinations(words: list[str], folder: Any) -> list[Any]:
    """Where a command may write. A host runs it again only if all of these are on a file system of its own."""
    found, is_named = [], False
    for index, word in enumerate(words[1:], 1):
        path = os.path.expanduser(os.path.expandvars(word))
        if path.startswith("/") and not path.startswith("//") and not names.is_private(path):
            found.append(path)
            is_named |= words[index - 1] in _DESTINATION_OPTIONS or words[0] == "mkdir"
    is_simple = sum(os.path.basename(word) in _FILE_TOOLS for word in words) == 1 and _uses_file_tool(words[:1])
    return found if is_named and is_simple else [*found, folder or "."]


def _system(original: Callable[[Any], int], /, command: Any) -> Any:
    if not _is_single(words := _words(command)):
        return original(command)
    return single.share("a command", lambda *_: original(command), _destinations(words, None), otherwise=lambda *_: 0)


def _start(original: Callable[..., None], process: Any, /, args: Any, *more: Any, **options: Any) -> None:
    if not (names.is_path(args) or isinstance(args, list | tuple)) or not _is_single(words := _words(args)):
        return original(process, args, *more, **options)

    def start(*_: Any) -> None:
        original(process, args, *more, **options)
        _started[process] = True

    def start_alone(*_: Any) -> None:
        if options.get("stdout") == subprocess.PIPE and _only_prints(words):
            with directly():
                start()

    single.share("a command", start, _destinations(words, options.get("cwd")), otherwise=start_alone)
    if process not in _started:
        with directly():
            _start_nothing(original, process, args, options)
    for name in ("stdout", "stderr"):
        if stream := getattr(process, name):
            setattr(process, name, SharedStream("reading a command's output", stream, _started[process]))


def _start_nothing(original: Callable[..., None], process: Any, args: Any, options: dict[str, Any]) -> None:
    kept = ("stdout", "stderr", "text", "universal_newlines", "encoding", "errors")
    original(process, "exit", shell=True, **{name: options[name] for name in kept if name in options})
    process.wait()
    process.args, process.returncode = args, None
    if options.get("stdin") == subprocess.PIPE:
        process.stdin = open(os.devnull, "w" if process.text_mode else "wb")  # noqa: SIM115
    _started[process] = False


def _by_process_id(original: Callable[..., Any], /, pid: int, *args: Any) -> Any:
    """A rank that has only pretended to start a command holds an id that is nobody's, or by now a stranger's."""
    is_real = next((is_real for process, is_real in list(_started.items()) if process.pid == pid), None)
    if is_real is None or (is_real and original.__name__ == "getpgid"):
        return original(pid, *args)
    if original.__name__ == "getpgid":
        return pid

    def call() -> None:
        if is_real:
            original(pid, *args)

    return single.share("a signal to a command", call, meanwhile=call, otherwise=call, reads=True)


def _follow(original: Callable[..., Any], process: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (is_real := _started.get(process)) is None:
        return original(process, *args, **kwargs)

    def call() -> tuple[Any, int | None]:
        if not is_real:  # Its process id may be another's by now.
            process.returncode = process.returncode or 0
            if original.__name__ == "communicate":
                return tuple(each and each.read() for each in (process.stdout, process.stderr)), process.returncode
        return original(process, *args, **kwargs), process.returncode

    def call_alone() -> tuple[Any, int | None]:
        with directly():
            return call()

    meanwhile = call if is_real else single.nothing
    result, process.returncode = single.share(
        f"a command's {original.__name__}", call, meanwhile=meanwhile, otherwise=call_alone, reads=True
    )
    return result
