"""Hostfiles, as they are written for Horovod, Open MPI, MPICH, DeepSpeed and PBS, and as any editor saves them."""

import codecs
import os
import re
import unicodedata

from halay._launch.hosts import USER, Host, is_ipv6, parse_host
from halay._launch.job import LaunchError

_MAX_BYTES = 64 << 20
_MAX_QUOTED = 80
_SETTINGS = {
    **dict.fromkeys(("slots", "cpu", "count"), "slots"),
    **dict.fromkeys(("max_slots", "slots_max", "max_cpu", "cpu_max", "max_count", "count_max"), "max_slots"),
    **dict.fromkeys(("user", "username", "user_name"), "user"),
    "port": "port",
}
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_REFUSALS = {
    r"\^": "excluding a host with ^ is not supported. Leave the host out",
    r"\+": "relative hosts such as +n2 are not supported. Give the host's name",
    r"rank \d": "this is a line of a rankfile. List each host as HOST slots=N: ranks are placed in that order",
    r"-": "a host's name cannot start with -",
    r"\{\\rtf": "the file is rich text. Save it as plain text",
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
    # A valid line is ASCII but for its comment and its spaces, so a wrong guess cannot change a host.
    return data.decode(_guess_encoding(data), errors="replace")


def parse_hostfile(text: str, source: str) -> list[Host]:
    """One entry for each distinct name, user and port, with the slots of all its lines."""
    slots: dict[Host, int] = {}
    for number, raw in enumerate(re.split(r"\r*\n|[\r\x85\u2028\u2029]", text), 1):
        if line := _without_noise(raw):
            try:
                host = _parse_line(line)
            except ValueError as error:
                quoted = line if len(line) <= _MAX_QUOTED else f"{line[:_MAX_QUOTED]}..."
                raise LaunchError(f"{source}, line {number}: {quoted!r}: {error}.") from None
            key = host._replace(slots=0)
            slots[key] = slots.get(key, 0) + host.slots
    if not slots:
        raise LaunchError(f"{source} names no host. Give each host a line, as in: node1 slots=2")
    return [host._replace(slots=count) for host, count in slots.items()]


def _guess_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    if b"\0" in data[:2]:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        data.decode()
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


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
