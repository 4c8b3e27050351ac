"""Slurm's short forms: `r[1-2]n[08-10]` for nodes, and `2(x3),1` for a number on each."""

import itertools
import math
import re

from halay._launch.hosts import MAX_HOSTS, NAME, quote
from halay._launch.job import LaunchError

_ITEM = re.compile(r"(?:[^\s,[\]]|\[[^[\]]*\])+")
_SPAN = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_REPEAT = re.compile(r"([0-9]{1,9})(?:\(x([0-9]{1,18})\))?")

# The numbers between two brackets: ranges, each with the width to which it pads.
_Spans = list[tuple[range, int]]


def expand_node_list(text: str) -> list[str]:
    """Every name, in order. The list is counted before anything is expanded."""
    if re.sub(r"[\s,]", "", _ITEM.sub("", text)):
        raise _invalid(text, "its brackets don't pair up")
    items = [[_parse_part(part, text) for part in re.split(r"(\[.*?\])", item)] for item in _ITEM.findall(text)]
    if not items:
        raise _invalid(text, "it is empty")
    if sum(math.prod(map(_count, parts)) for parts in items) > MAX_HOSTS:
        raise _too_long(text)
    names = []
    for parts in items:
        for pieces in itertools.product(*map(_spell, parts)):
            names.append(name := "".join(pieces))
            if not NAME.fullmatch(name):
                raise _invalid(text, f"{quote(name)} is not a host's name")
    return names


def expand_counts(text: str) -> list[int]:
    repeats = []
    for entry in text.split(","):
        if not (match := _REPEAT.fullmatch(entry.strip())):
            raise LaunchError(f"{quote(text)} is not a list of counts such as 2(x3),1.")
        repeats.append((int(match[1]), int(match[2] or 1)))
    if sum(times for _, times in repeats) > MAX_HOSTS:
        raise _too_long(text)
    return [count for count, times in repeats for _ in range(times)]


def _parse_part(part: str, text: str) -> str | _Spans:
    if not part.startswith("["):
        return part
    spans = []
    for span in part[1:-1].split(","):
        match = _SPAN.fullmatch(span)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise _invalid(text, f"{quote(span)} is not a number or a rising range")
        spans.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return spans


def _count(part: str | _Spans) -> int:
    return 1 if isinstance(part, str) else sum(len(numbers) for numbers, _ in part)


def _spell(part: str | _Spans) -> list[str]:
    return [part] if isinstance(part, str) else [f"{n:0{width}}" for numbers, width in part for n in numbers]


def _invalid(text: str, reason: str) -> LaunchError:
    return LaunchError(f"{quote(text)} is not a node list such as node[01-04,07]: {reason}.")


def _too_long(text: str) -> LaunchError:
    return LaunchError(f"{quote(text)} stands for more than {MAX_HOSTS:,} hosts, which is the limit.")
