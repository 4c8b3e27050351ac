import random

import pytest

from halay._launch import lines
from halay._launch.lines import Log, Screen
from tests.launch.jobs import rows


def merged(merger, *writes):
    return b"".join(merger.feed(source, source.encode() + b":", *write) for source, *write in writes)


@pytest.mark.parametrize("make", [Log, lambda: Screen(80)], ids=["log", "screen"])
@pytest.mark.parametrize("seed", range(10))
def test_lines_stay_whole_however_the_writes_interleave(make, seed):
    chance = random.Random(seed)
    texts = {name: [name * chance.randrange(30) for _ in range(20)] + [name] for name in "abc"}
    left = {name: "\n".join(text).encode() for name, text in texts.items()}
    writes = []
    while left:
        name, size = chance.choice(sorted(left)), chance.randrange(1, 50)
        data = left.pop(name)
        writes.append((name, data[:size]))
        if data:
            left[name] = data[size:]
    shown = rows(merged(make(), *writes))
    assert len(shown) == 3 * 21 + 1
    for name, text in texts.items():
        assert [row[2:] for row in shown if row.startswith(f"{name}:")] == text


def test_a_log_keeps_every_byte_however_it_is_cut():
    data = bytes(range(256)).replace(b"a", b"") + b"\r\n\n\r\rx\r\n\r\n"
    for size in (1, 2, 7, len(data)):
        writes = [("a", data[start : start + size]) for start in range(0, len(data), size)]
        assert merged(Log(), *writes, ("a", b"")).replace(b"a:", b"") == data


def test_a_log_shows_a_bar_at_once_and_lets_nothing_overwrite_it():
    log = Log()
    assert rows(merged(log, ("a", b"\r10%"))) == ["a:10%"]
    rest = merged(log, ("b", b"hi\n"), ("a", b"\r20%"), ("a", b"\r100%"), ("b", b"bye\n"), ("a", b"\n"))
    assert rows(rest) == ["", "b:hi", "a:100%", "b:bye", ""]


def test_a_bar_written_in_pieces_is_whole_after_an_interruption():
    output = merged(Log(), ("a", b"\rstep"), ("b", b"hi\n"), ("a", b" 5"), ("a", b""))
    assert rows(output) == ["a:step", "b:hi", "a:step 5", ""]


def test_on_a_screen_lines_scroll_above_the_bar():
    output = merged(Screen(80), ("a", b"\rten percent"), ("b", b"hi\n"), ("a", b"\r20%"), ("b", b"bye\n"))
    assert rows(output) == ["b:hi", "b:bye", "a:20%"]


def test_one_bar_keeps_the_row_until_it_falls_silent():
    writes = [("a", b"\r1", 10.0), ("b", b"\r1", 10.1), ("a", b"\r2", 10.2), ("b", b"\r2", 10.3)]
    assert rows(merged(Screen(80), *writes)) == ["a:2"]
    assert rows(merged(Screen(80), *writes, ("b", b"\r3", 12.0))) == ["b:3"]
    assert rows(merged(Screen(80), *writes, ("b", b"\n", 10.4), ("a", b"\n", 10.5))) == ["b:2", "a:2", ""]


def test_a_screen_does_not_erase_a_line_that_has_wrapped():
    assert rows(merged(Screen(8), ("a", b"0123456789"), ("b", b"hi\n"))) == ["a:0123456789", "b:hi", ""]


@pytest.mark.parametrize("make", [Log, lambda: Screen(80)], ids=["log", "screen"])
def test_an_endless_line_is_broken(make, monkeypatch):
    monkeypatch.setattr(lines, "LONGEST_LINE_BYTES", 4)
    assert merged(make(), *[("a", b"xyz")] * 4) == b"a:xyzxyz\n" * 2
