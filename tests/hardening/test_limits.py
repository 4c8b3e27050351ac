"""Both sides of the limits in docs/limits.md. Input far past one would take hours or all memory if it were expanded."""

import gzip
import os
import socket
import struct
import tracemalloc
from unittest import mock

import numpy as np
import pytest

from halay import _native
from halay._cluster import jobs
from halay._cluster.errors import BadRequestError
from halay._cluster.model import Image
from halay._cluster.request import Request, check_choices, make_spec
from halay._config import Placement, read_settings
from halay._control import messages
from halay._control.addresses import MAX_ADDRESSES, Address, own_addresses
from halay._control.client import meet_at_hub
from halay._control.seating import Card, Seat, arrange
from halay._control.server import Rendezvous
from halay._demo.files import find_files
from halay._demo.idx import DataError, read_idx
from halay._elastic import checkpoint_file, packing
from halay._elastic.checkpoint_folder import Folder
from halay._launch import link
from halay._launch.config_file import add_config_file
from halay._launch.elastic.discovery import Discovery
from halay._launch.flags import Choice
from halay._launch.hostfile import parse_hostfile, read_hostfile
from halay._launch.hosts import Host, parse_hosts, place
from halay._launch.job import LaunchError
from halay._launch.node_list import expand_counts, expand_node_list
from halay._launch.schedulers import read_allocation
from halay._linux import memfd_create
from tests.demo.idx_files import header, write_set
from tests.hardening.parsers import SECRET, as_file
from tests.launch.jobs import wait_until

MIB = 1 << 20


def peak_memory(refusal, message, function, *arguments):
    tracemalloc.start()
    try:
        with pytest.raises(refusal, match=message):
            function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_the_size_of_a_hostfile():
    data = (b"a #".ljust(4095, b"x") + b"\n") * (64 * MIB // 4096)
    with as_file(data) as path:
        assert read_hostfile(path) == [Host("a", 16384)]
    with as_file(data + b"\n") as path, pytest.raises(LaunchError, match="larger than 64 MiB"):
        read_hostfile(path)


@pytest.mark.parametrize("ending", ["\n", "\r"])
def test_the_lines_of_a_hostfile(ending):
    text = f"a{ending}" + ending * 999_999
    assert parse_hostfile(text, "hosts") == [Host("a")]
    with pytest.raises(LaunchError, match="more than 1,000,000 lines"):
        parse_hostfile(text + "b", "hosts")


def test_the_length_of_a_line():
    assert parse_hostfile("b".ljust(4096), "hosts") == [Host("b")]
    with pytest.raises(LaunchError, match="line 2: it has more than 4,096 characters"):
        parse_hostfile("a\n" + "b".ljust(4097), "hosts")


@pytest.mark.slow
def test_the_hosts_of_a_hostfile():
    text = "".join(f"n{number}\n" for number in range(100_000))
    assert len(parse_hostfile(text, "hosts")) == 100_000
    with pytest.raises(LaunchError, match="more than 100,000 hosts"):
        parse_hostfile(text + "a", "hosts")


@pytest.mark.parametrize(
    "parse",
    [parse_hosts, expand_node_list, lambda name: parse_hosts(f"{name}@a"), lambda name: parse_hostfile(name, "")],
)
def test_the_length_of_a_name(parse):
    assert "n" * 255 in str(parse("n" * 255))
    for length in (256, 4000):
        with pytest.raises(LaunchError) as refusal:
            parse("n" * length)
        assert len(str(refusal.value)) < 400


def test_slurms_counts():
    assert len(expand_counts("1(x99999),2")) == 100_000
    for text in ("1(x100000),2", "1(x999999999999999999)"):
        with pytest.raises(LaunchError, match="more than 100,000 hosts"):
            expand_counts(text)
    with pytest.raises(LaunchError, match="SLURM_NTASKS_PER_NODE: .* not a number of tasks"):
        read_allocation({"SLURM_JOB_NODELIST": "n[1-1000]", "SLURM_NTASKS_PER_NODE": "1(x100000)"})


def test_the_ranks_of_a_host():
    assert len(place([Host("a", 4096)], None)[0].placements) == 4096
    with pytest.raises(LaunchError, match="limit is 4,096 a host"):
        place([Host("a", 4097)], None)
    with pytest.raises(LaunchError, match="no slots"):
        place([Host("a", 0)], None)
    with pytest.raises(ValueError, match="at most 4096 ranks"):
        _native.Channel(memfd_create("memory"), 0, 4097, False, bool)


@pytest.mark.slow
def test_the_ranks_of_a_job():
    hosts = [Host(f"n{number}", 1000) for number in range(1001)]
    assert place(hosts, 1_000_000)[-1].placements[-1].rank == 999_999
    with pytest.raises(LaunchError, match="limit is 1,000,000"):
        place(hosts, 1_000_001)


def test_the_dimensions_of_a_strided_tensor():
    source, target = np.arange(2, dtype=np.uint8), np.zeros(4, np.uint8)

    def copy(dimensions):
        memory = (target.ctypes.data, 1, (1,) * (dimensions - 1) + (2,), (2,) * dimensions)
        _native.copy_into(memory, source.ctypes.data, 2)

    copy(64)
    assert target.tolist() == [0, 0, 1, 0]
    with pytest.raises(ValueError, match="at most 64 dimensions"):
        copy(65)


def test_the_addresses_of_a_host():
    many = [Address("eth0", "fd00::1", ""), *(Address("eth1", f"10.0.0.{number}", "") for number in range(64))]
    with mock.patch("halay._control.addresses._list_addresses", return_value=many):
        assert (own_addresses(), own_addresses(["eth0"])) == (many[1:], many[:1])


def discover(script):
    discovery, results = Discovery(script, 1, os.environ), []
    try:
        wait_until(lambda: results.append(discovery.poll()) or results[-1])
    finally:
        discovery.close()
    return results[-1]


def test_the_output_of_a_discovery_script():
    script = "echo a; head -c {} /dev/zero | tr '\\0' ' '; echo b"
    assert discover(script.format(16 * MIB - 4)) == [Host("a"), Host("b")]
    for endless in (script.format(16 * MIB - 3), "yes a", "yes >&2"):
        assert "more than 16 MiB" in discover(endless).text


def test_the_time_of_a_discovery_script():
    with mock.patch("halay._launch.elastic.discovery._LIMIT_SECONDS", 0.05):
        assert "has not ended within" in discover("sleep 1000").text


def read_config(text):
    with as_file(text.encode()) as path:
        return add_config_file({"--config-file": Choice("--config-file", str(path))})[0]


def test_the_size_of_a_config_file():
    text = "controller: gloo\n#".ljust(64 * 1024, "x")
    assert "--gloo" in read_config(text)
    with pytest.raises(LaunchError, match="larger than 64 KiB"):
        read_config(text + "x")


def test_a_config_file_that_expands():
    assert "--gloo" in read_config("controller: gloo\nunknown: " + "[" * 20 + "]" * 20)
    lists = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    merges = "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))
    for text in (
        "controller: " + "[" * 30_000 + "]" * 30_000,
        f"a0: &a0 [x]\n{lists}controller: *a60",
        f"a0: &a0 [x]\n{lists}timeline: {{filename: *a60}}",
        f"a0: &a0 {{k: v}}\n{merges}",
    ):
        with pytest.raises(LaunchError):
            read_config(text)


def test_the_length_of_a_control_message():
    room = 192 * 1024 - len(messages.seal({"": ""}, SECRET))
    assert messages.unseal(messages.seal({"": "x" * room}, SECRET), SECRET) == {"": "x" * room}
    with pytest.raises(messages.BadMessageError, match="longer than"):
        messages.unseal(messages.seal({"": "x" * (room + 1)}, SECRET), SECRET)


@pytest.mark.parametrize("length", [192 * 1024 + 1, 2**32 - 1])
def test_a_stream_is_refused_by_its_length_field(length):
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(messages.BadMessageError, match="longer than"):
        theirs.sendall(length.to_bytes(4))
        messages.StreamReader().read(ours, SECRET)


def test_the_largest_seat_arrives_and_too_long_a_list_of_ranks_is_refused():
    ip, name = ":".join(["abcd"] * 8), "n" * 255
    addresses = [Address("i" * 15, ip, f"{ip}/128", 800_000)] * MAX_ADDRESSES
    card = Card("host", name, "network", 65535, addresses)
    ((*fields, _, (endpoint,)),) = arrange([card._asdict()])
    # A leader of 100,000 hosts probes 17, and knows its own door and its parent's.
    seat = [*fields, list(range(10**6 - 4096, 10**6)), [endpoint._replace(host=99_999, leader=999_999)] * 19]
    server = Rendezvous(send_up=lambda rank, _: server._send(server._at_hub.pop(rank), {"seat": seat}))
    server.start()
    try:
        settings = read_settings(server.environment | Placement().as_environment())
        assert meet_at_hub(settings, range(25_000), card) == Seat.from_json(seat)
        with pytest.raises(ValueError, match="list of ranks is too long"):
            meet_at_hub(settings, range(40_000), card)
    finally:
        server.close()


def test_the_length_of_a_launcher_frame():
    assert link.FrameReader().feed(struct.pack("!BII", link.Kind.ORDER, 0, 256 * MIB)) == []
    with pytest.raises(ValueError, match="not a frame"):
        link.FrameReader().feed(struct.pack("!BII", link.Kind.ORDER, 0, 256 * MIB + 1))


def test_the_dimensions_of_an_idx_file():
    with as_file(header(*[1] * 8) + b"\7") as path:
        assert read_idx(path).ndim == 8
    with as_file(header(*[1] * 9) + b"\7") as path, pytest.raises(DataError, match="not an IDX file"):
        read_idx(path)


def test_an_idx_file_is_unpacked_no_further_than_its_header_promises():
    zeros = gzip.compress(bytes(MIB))
    with as_file(gzip.compress(header(MIB)) + zeros) as path:
        assert read_idx(path).shape == (MIB,)
    with as_file(gzip.compress(header(MIB)) + zeros * 4096) as path:
        assert peak_memory(DataError, "holds more", read_idx, path) < 8 * MIB
    with as_file(gzip.compress(header(2**32 - 1, 2**32 - 1)) + zeros) as path:
        assert peak_memory(DataError, "more than it holds", read_idx, path) < MIB


def test_the_depth_of_the_search_for_idx_files(tmp_path):
    paths = write_set(tmp_path / "a/b/c/d")
    assert list(find_files(tmp_path / "a")) == paths
    with pytest.raises(DataError, match="holds no IDX files"):
        find_files(tmp_path)


def test_the_breadth_of_the_search_for_idx_files(tmp_path):
    paths = write_set(tmp_path / "last")
    for number in range(1998):
        (tmp_path / str(number)).mkdir()
    assert list(find_files(tmp_path)) == paths
    (tmp_path / "another").mkdir()
    with pytest.raises(DataError, match="holds no IDX files"):
        find_files(tmp_path)


@pytest.mark.parametrize(("count", "first_length"), [(0, 1), (MIB // 8, 1), (2**64 - 1, 1), (2, 2**64 - 1)])
def test_a_checkpoints_table_is_checked_before_it_is_followed(tmp_path, count, first_length):
    checkpoint_file.write(path := tmp_path / "file", packing.pack(np.zeros(2 * MIB, np.uint8)))
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), struct.pack("<QQ", count, first_length) + bytes(1000) * (count > 2), 16)
    assert peak_memory(checkpoint_file.DamagedError, "cut short|holds more", checkpoint_file.read, path) < 2 * MIB


def test_only_a_regular_file_is_a_checkpoint(tmp_path):
    os.mkfifo(tmp_path / "state1-commit0000000001-pipe.ckpt")
    (tmp_path / "state1-commit0000000002-zero.ckpt").symlink_to("/dev/zero")
    assert Folder(tmp_path, 1).entries() == []


@pytest.mark.parametrize(
    ("field", "most", "more"),
    [("nodes", 1000, 1001), ("slots", 4096, 4097), ("gpus", 4096, 4097), ("shm_size", "64T", "65T")],
)
def test_the_size_of_a_cluster(field, most, more):
    image = mock.Mock(Image)
    assert make_spec(Request("demo", **{field: most}), image).name == "demo"
    with pytest.raises(BadRequestError, match=str(most)):
        make_spec(Request("demo", **{field: more}), image)


def test_a_clusters_name_and_command():
    check_choices(Request("n" * 40), ["local"])
    with pytest.raises(BadRequestError, match="up to 40"):
        check_choices(Request("n" * 41), ["local"])
    with mock.patch.object(jobs, "_ask", return_value="started"):
        assert jobs.start_job("demo", "é" * 50_000) == "started"
        with pytest.raises(BadRequestError, match="at most 100,000 bytes"):
            jobs.start_job("demo", "é" * 50_000 + "x")
