"""From faulthandler's dump of all threads to the few frames that tell where a script is."""

import os
import re
from collections.abc import Sequence

from halay._diagnosis.account import StackFrame

_SHOWN_FRAMES = 4
_FRAME = re.compile(r'^ +File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_THREAD = re.compile(r"^(?:Current t|T)hread 0x.*$", re.MULTILINE)
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3\.\d+t?/|^<frozen ")
_HALAY = os.path.dirname(os.path.dirname(__file__)) + os.sep
# What the main thread runs while a script's work goes on in another thread, or after the script has ended.
_THREAD_WAITS = ("threading.py", "concurrent/futures/_base.py")


def read_threads(dump: bytes) -> list[list[StackFrame]]:
    """The main thread first, and in each the innermost frame last."""
    threads = reversed(_THREAD.split(dump.decode("ascii", "replace")))
    found = [
        [StackFrame(_text(f), int(n), _text(name)) for f, n, name in _FRAME.findall(text)][::-1] for text in threads
    ]
    return found[:1] + [frames for frames in found[1:] if frames]


def locate(threads: Sequence[Sequence[StackFrame]]) -> list[StackFrame]:
    """The script's innermost frames, and the library's function that they are in."""
    main, *others = threads
    if not main or main[-1].file.endswith(_THREAD_WAITS):
        main = next((frames for frames in others if any(map(is_users, frames))), main)
    outside = [frame for frame in _without_our_callees(main) if not frame.file.startswith((_HALAY, "<frozen "))]
    own = [frame for frame in outside if is_users(frame)] or outside  # A script may be installed as a package.
    return own[-_SHOWN_FRAMES:] + [frame for frame in outside[-1:] if frame is not own[-1]]


def has_script_ended(threads: Sequence[Sequence[StackFrame]]) -> bool:
    return any(frame.function == "_shutdown" and frame.file.endswith("threading.py") for frame in threads[0][:1])


def is_users(frame: StackFrame) -> bool:
    return not frame.file.startswith(_HALAY) and not _LIBRARY.search(frame.file)


def _without_our_callees(frames: Sequence[StackFrame]) -> Sequence[StackFrame]:
    """How Halay waits is of no interest. What it imports is."""
    for index in reversed(range(len(frames))):
        if is_users(frames[index]) or frames[index].function == "<module>":
            break
        if frames[index].file.startswith(_HALAY):
            return frames[:index]
    return frames


def _text(escaped: str) -> str:
    return re.sub(r"\\(x[0-9a-f]{2}|u(?!d[89a-f])[0-9a-f]{4}|U000[0-9a-f]{5})", _character, escaped)


def _character(escape: re.Match[str]) -> str:
    character = chr(int(escape[1][1:], 16))
    return character if character.isprintable() else escape[0]
