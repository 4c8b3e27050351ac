import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from halay._launch.hostfile import parse_hostfile, read_hostfile
from halay._launch.hosts import Host
from halay._launch.job import LaunchError

SAMPLE = "a slots=2 max_slots=4\n# Zoë's machines…\n\nb\nme@c:3 // spare\nb\n"
HOSTS = [Host("a", 2), Host("b", 2), Host("c", 3, "me")]


@pytest.mark.parametrize(
    ("line", "host"),
    [
        *((line, Host("a", 2)) for line in ("a slots=2", "a cpu = 2", "a\tcount= 2", "a:2", " a SLOTS =2#two")),
        *((line, Host("a", 2)) for line in ("a slots=2 max-slots=4", "a max_slots=2", "a:2 slots=2", "a\na")),
        ("me@a", Host("a", 1, "me")),
        ("a user=me port=2222", Host("a", 1, "me", 2222)),
        ("[::1]:2", Host("::1", 2)),
        ("me@fe80::1 slots=2", Host("fe80::1", 2, "me")),
        ("fd00::1:2", Host("fd00::1:2")),
        ("10.0.0.1:2", Host("10.0.0.1", 2)),
        ("gpu_box-1", Host("gpu_box-1")),
        ("rank slots=2", Host("rank", 2)),
    ],
)
def test_forms(line, host):
    assert parse_hostfile(line, "hosts") == [host]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_as_editors_save_it(tmp_path, encoding, ending):
    path = tmp_path / "hosts"
    text = SAMPLE.replace("\n", ending)
    path.write_bytes(text.encode(encoding))
    assert read_hostfile(path) == HOSTS
    path.write_bytes(f"{text}^d".encode(encoding))
    with pytest.raises(LaunchError, match="hosts, line 7: "):
        read_hostfile(path)


@pytest.mark.parametrize("data", [b"a\xa0slots=2", b"node1\0\0\0"])
def test_bytes_that_are_no_text_are_named(tmp_path, data):
    (path := tmp_path / "hosts").write_bytes(data)
    with pytest.raises(LaunchError, match="not Unicode text"):
        read_hostfile(path)


def test_invisible_characters_are_dropped():
    assert parse_hostfile("a\N{NO-BREAK SPACE}slots=2", "hosts") == [Host("a", 2)]
    assert parse_hostfile("\ufeffa\u200b:2\n\ufeffb\n\x1a", "hosts") == [Host("a", 2), Host("b")]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("^a", "excluding"),
        ("+n2", "relative"),
        ("rank 0=a slot=1", "rankfile"),
        ("-v", "cannot start with -"),
        (r"{\rtf1\ansi", "plain text"),
        *((line, "expected one HOST") for line in ("a;b", "$(a)", "`a`", "a:2,b:2", "slots=2", "a:", "nöde")),
        *((line, "may follow the host") for line in ("a b", "a 2", "a slot=2", "a slots", "a:2 binding=core")),
        *((line, "slots must be a whole number") for line in ("a slots=0", "a:0", "a slots=-1", "a slots=", "a cpu=²")),
        ("a:2 slots=4", "both 2 and 4"),
        ("me@a user=you", "both me and you"),
        ("a slots=4 max_slots=2", "more than max_slots"),
        ("a port=70000", "at most 65535"),
        ("a user=-v", "user's name"),
    ],
)
def test_a_bad_line_is_named_by_its_number(line, reason):
    with pytest.raises(LaunchError, match=f"hosts, line 3: .*{reason}"):
        parse_hostfile(f"good\n\n{line}\n", "hosts")


def test_files_that_hold_no_list(tmp_path):
    (tmp_path / "empty").write_text("# nothing\n")
    for path, message in [
        (tmp_path / "empty", "names no host"),
        (tmp_path / "missing", "cannot read the hostfile .*missing: No such file"),
        (tmp_path, "Is a directory"),
        ("/dev/zero", "larger than 64 MiB"),
    ]:
        with pytest.raises(LaunchError, match=message):
            read_hostfile(path)


@given(st.lists(st.sampled_from(["a", "slots", "port", "user", *"=:@[]%-#;$02 \n", "::1"])).map("".join))
def test_any_text_gives_safe_hosts_or_a_message(text):
    with contextlib.suppress(LaunchError):
        for host in parse_hostfile(text, "hosts"):
            assert host.slots > 0
            for word in filter(None, (host.name, host.user)):
                assert not word.startswith("-") and not set(word) & set(";$ []")
