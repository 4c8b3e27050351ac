"""Hostfiles, as they are written for Horovod, Open MPI, MPICH, DeepSpeed and PBS."""

import json
import os
import re
import unicodedata
from collections import Counter

from halay._launch.hosts import MAX_HOSTS, MAX_RANKS, USER, Host, is_ipv6, parse_host, quote
from halay._launch.job import LaunchError

_MAX_BYTES = 64 << 20
_MAX_LINES = MAX_RANKS
_MAX_LINE_LENGTH = 4096
_SETTINGS = {
    **dict.fromkeys(("slots", "cpu", "count"), "slots"),
    **dict.fromkeys(("max_slots", "slots_max", "max_cpu", "cpu_max", "max_count", "count_max"), "max_slots"),
    **dict.fromkeys(("user", "username", "user_name"), "user"),
    "port": "port",
}
_REFUSALS = {
    r"\^": "excluding a host with ^ is not supported. Leave the host out",
    r"\+": "relative hosts such as +n2 are not supported. Give the host's name",
    r"rank \d": "this is a line of a rankfile. List each host as HOST slots=N: ranks are placed in that order",
    r"-": "a host's name cannot start with -",
    r"\{\\rtf": "the file is rich text. Save it as plain text",
    r".*[\0\ufffd]": "the file is not Unicode text. Save it as UTF-8",
}


def read_hostfile(path: str | os.PathLike[str]) -> list[Host]:
    return parse_hostfile(read_text(path, "the hostfile"), os.fspath(path))


def read_text(path: str | os.PathLike[str], role: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise LaunchError(f"cannot read {role} {os.fspath(path)}: {error.strerror}. Check the path.") from None
    if len(data) > _MAX_BYTES:
        raise LaunchError(f"{role} {os.fspath(path)} is larger than {_MAX_BYTES >> 20} MiB. Check the path.")
    # Notepad and PowerShell write UTF-16. A host is ASCII, so JSON's rule fits, and a comment may be in any encoding.
    return data.decode(json.detect_encoding(data), errors="replace")


def parse_hostfile(text: str, source: str) -> list[Host]:
    """One entry for each distinct name, user and port, with the slots of all its lines."""
    lines = split_lines(text, source)
    slots: dict[Host, int] = {}
    for raw, times in Counter(lines).items():  # PBS repeats a host's line for each of its cores.
        if not (line := _without_noise(raw)):
            continue
        try:
            host = _parse_line(line)
        except ValueError as error:
            raise LaunchError(f"{source}, line {lines.index(raw) + 1}: {quote(line)}: {error}.") from None
        key = host._replace(slots=0)
        slots[key] = slots.get(key, 0) + host.slots * times
        if len(slots) > MAX_HOSTS:
            raise LaunchError(f"{source} has more than {MAX_HOSTS:,} hosts, which is the limit.")
    if not slots:
        raise LaunchError(f"{source} names no host. Give each host a line, as in: node1 slots=2")
    return [host._replace(slots=count) for host, count in slots.items()]


def split_lines(text: str, source: str) -> list[str]:
    """With any system's line endings, even those that were converted twice."""
    lines = re.split(r"\r?\r?\n|[\r\x85\u2028\u2029]", text, maxsplit=_MAX_LINES)
    if len(lines) > _MAX_LINES and lines[-1]:
        raise LaunchError(f"{source} has more than {_MAX_LINES:,} lines, which is the limit. Check the path.")
    for number, line in enumerate(lines, 1):
        if len(line) > _MAX_LINE_LENGTH:
            raise LaunchError(
                f"{source}, line {number}: it has more than {_MAX_LINE_LENGTH:,} characters, which is the limit. "
                "Give each host a line."
            )
    return lines


def _without_noise(line: str) -> str:
    """Drop the comment, and what nobody sees: byte-order marks, zero-width spaces and DOS's end-of-file mark."""
    line = re.split(r"#|//", line, maxsplit=1)[0].replace("\x1a", "")
    if not line.isascii():
        line = "".join(character for character in line if unicodedata.category(character) != "Cf")
    return " ".join(line.split())


def _parse_line(line: str) -> Host:
    for start, reason in _REFUSALS.items():
        if re.match(start, line):
            raise ValueError(reason)
    entry, *words = re.sub(" ?= ?", "=", line).split()
    user, at, address = entry.rpartition("@")
    if is_ipv6(address):  # With no brackets, its last group is not a count.
        entry = f"{user}{at}[{address}]"
    host = parse_host(entry)
    if host is None:
        raise ValueError("expected one HOST, HOST:N or HOST slots=N, where HOST has only letters, digits and . _ -")
    given = [("slots", str(host.slots))] if re.search(r":\d+$", entry) else []
    given += [("user", host.user)] if host.user else []
    settings: dict[str, str] = {}
    for name, value in given + [_parse_setting(word) for word in words]:
        if settings.setdefault(name, value) != value:
            raise ValueError(f"{name} is given as both {settings[name]} and {value}. Keep one")
    return _host_from(host.name, settings)


def _parse_setting(word: str) -> tuple[str, str]:
    name, is_assigned, value = word.partition("=")
    known = _SETTINGS.get(name.lower().replace("-", "_"))
    if not known or not is_assigned:
        raise ValueError("only slots=N, max_slots=N, user=NAME and port=N may follow the host")
    return known, value


def _host_from(name: str, settings: dict[str, str]) -> Host:
    user = settings.pop("user", None)
    if user is not None and not USER.fullmatch(user):
        raise ValueError("a user's name has only letters, digits and . _ - @, and does not start with -")
    for setting, value in settings.items():
        if not re.fullmatch("[0-9]{1,9}", value) or not int(value):
            raise ValueError(f"{setting} must be a whole number, 1 or more")
    numbers = {setting: int(value) for setting, value in settings.items()}
    slots = numbers.get("slots") or numbers.get("max_slots", 1)
    if slots > numbers.get("max_slots", slots):
        raise ValueError("slots is more than max_slots")
    if numbers.get("port", 0) > 65535:
        raise ValueError("a port is at most 65535")
    return Host(name, slots, user, numbers.get("port"))
