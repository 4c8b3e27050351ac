"""For each parser of ours: valid input, and what must hold for any input at all.

A check takes bytes, and returns whether they were accepted. It lets through any error but the documented one.
"""

import contextlib
import functools
import gzip
import hashlib
import hmac
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from halay._control.messages import BadMessageError, StreamReader, frame, unseal
from halay._demo.idx import DataError, read_idx
from halay._elastic import checkpoint_file, packing
from halay._errors import HorovodInternalError
from halay._launch import command_line, link
from halay._launch.config_file import add_config_file
from halay._launch.elastic.discovery import Mishap, read_hosts
from halay._launch.flags import Choice
from halay._launch.hostfile import read_hostfile
from halay._launch.hosts import Host, merge, parse_hosts, place
from halay._launch.job import LaunchError
from halay._launch.lines import Log, Screen
from halay._launch.mpi_output import RESULT_MARK, MpiOutput
from halay._launch.node_list import expand_node_list
from halay._launch.schedulers import read_allocation
from halay._linux import memfd_create
from halay._plan.posts import Announcement, Stance, decode_post, encode_post
from halay._request import Kind, Signature, TensorSpec
from tests.demo.idx_files import encode

SECRET = "the job's"


class Parser(NamedTuple):
    check: Callable[[bytes], bool]
    samples: tuple[bytes, ...]


PARSERS: dict[str, Parser] = {}


def parser(*samples, refusals=()):
    def register(function):
        @functools.wraps(function)
        def check(data):
            try:
                return function(data) is not False
            except refusals:
                return False

        PARSERS[function.__name__] = Parser(check, samples)
        return check

    return register


@contextlib.contextmanager
def as_file(data):
    with open(memfd_create("input"), "wb", buffering=0) as file:
        file.write(data)
        yield Path(f"/proc/self/fd/{file.fileno()}")


def _assert_usable(hosts):
    """They become arguments of ssh and srun."""
    assert hosts
    for word in filter(None, (word for host in hosts for word in (host.name, host.user))):
        assert word.isascii() and word[0] != "-" and not set(word) & set(" \t\n\0;&|$`'\"\\()<>[]*?~!#")
    if sum(host.slots for host in hosts) < 100:
        assert sum(len(seating.placements) for seating in place(hosts, None)) == sum(h.slots for h in hosts) > 0
    else:
        merge(hosts)


@parser(
    b"a slots=2 max_slots=4\r\n# spare\nb\nb\nme@c:3 // x\n",
    b"\xef\xbb\xbf[fd00::1]:2\nfe80::1%eth0 cpu = 2 user=me port=22",
    refusals=LaunchError,
)
def hostfile(data):
    with as_file(data) as path:
        _assert_usable(read_hostfile(path))


@parser(b"a:2, me@b.test,[::1]:2,10.0.0.1:3", refusals=LaunchError)
def host_list(data):
    _assert_usable(parse_hosts(os.fsdecode(data)))


@parser(b"r[1-2]n[08-10,7].test,x b4-[9-11]", refusals=LaunchError)
def node_list(data):
    names = expand_node_list(os.fsdecode(data))
    _assert_usable([Host(name) for name in (names[0], names[-1])])


@parser(
    b"SLURM_JOB_NODELIST=n[1-4]\nSLURM_TASKS_PER_NODE=2(x3),1\nSLURM_NTASKS=7\nSLURM_GPUS_PER_NODE=a100:4",
    b"SLURM_NODELIST=a,b\nSLURM_NTASKS_PER_NODE=1\nSLURM_GPUS=3\nSLURM_GPUS_ON_NODE=2",
    b"SLURM_JOB_NODELIST=a,b,c\nSLURM_TASKS_PER_NODE=2\nSLURM_STEP_NODELIST=b\nSLURM_GPUS_PER_TASK=1",
    b"SLURM_JOB_NODELIST_HET_GROUP_0=a\nSLURM_JOB_NODELIST_HET_GROUP_1=b[1-2]\nSLURM_TASKS_PER_NODE_HET_GROUP_1=3(x2)",
    b"LSB_MCPU_HOSTS=a 2 b 4",
    refusals=LaunchError,
)
def scheduler_variables(data):
    variables = dict(line.partition("=")[::2] for line in os.fsdecode(data).split("\n"))
    allocation = read_allocation({name: value for name, value in variables.items() if not name.endswith("FILE")})
    if allocation is None:
        return False
    _assert_usable(allocation.hosts[:100])
    return True


@parser(b"a 2 all.q@a UNDEFINED\nb.test 4 all.q@b 0,0:0,1\n", refusals=LaunchError)
def grid_engine_file(data):
    with as_file(data) as path:
        _assert_usable(read_allocation({"PE_HOSTFILE": str(path)}).hosts)


@parser(b"a:2\nb # spare\n\n[::1]:4\r\nme@c:0\n")
def discovery_output(data):
    result = read_hosts(data.decode(errors="replace"), 1)
    if isinstance(result, Mishap):
        return False
    _assert_usable([host._replace(slots=1) for host in result])
    return True


@parser(
    b"controller: gloo\nparams:\n  fusion_threshold_mb: 32\n  cycle_time_ms: 1.5\nautotune:\n  enabled: true\n"
    b"  log_file: log.csv\ntimeline: {filename: &f t.json, mark_cycles: no}\nlogging:\n  level: INFO\n",
    b"stall_check:\n  enabled: !!bool false\n  warning_time_seconds: !!int 120\nsince: 2020-01-01\nlist: [1, [2]]\n",
    refusals=LaunchError,
)
def config_file(data):
    with as_file(data) as path:
        choices, _ = add_config_file({"--config-file": Choice("--config-file", str(path))})
    assert not any("\0" in choice.value for choice in choices.values() if isinstance(choice.value, str))


@parser(
    b"-np\n2\n-Ha:2\n--mpi-args=-x 'A B'\n--blacklist-cooldown-range\n1\n2\n--verb\n--\npython", refusals=LaunchError
)
def launcher_flags(data):
    words = os.fsdecode(data).split("\n")
    _, command = command_line.parse(words)
    assert command == words[len(words) - len(command) :]


class _Stream:
    """Gives a few bytes at a time."""

    def __init__(self, data):
        self.data = data

    def recv(self, most):
        assert most > 0
        piece, self.data = self.data[: min(most, 7)], self.data[min(most, 7) :]
        return piece


_MESSAGE = {"meet": [0, 1], "rank": 0, "card": {"host": "é", "port": 1.5e3}}


@parser(frame(_MESSAGE, SECRET), refusals=(BadMessageError, ConnectionResetError))
def control_stream(data):
    reader, stream = StreamReader(), _Stream(data)
    while (message := reader.read(stream, SECRET)) is None:
        pass
    assert message == _MESSAGE, "nothing else was ever signed"
    assert frame(_MESSAGE, SECRET) + stream.data == data


@parser(frame(_MESSAGE, SECRET)[36:], refusals=BadMessageError)
def signed_message(data):
    assert isinstance(unseal(hmac.digest(SECRET.encode(), data, "sha256") + data, SECRET), dict)


@parser(link.pack(link.Kind.STDOUT, 3, b"text\n") + link.pack(link.Kind.BEAT) + link.pack_fields(link.Kind.STOP, n=9))
def launcher_frames(data):
    reader, frames = link.FrameReader(), []
    try:
        for start in range(0, len(data), 5):
            frames += reader.feed(data[start : start + 5])
    except ValueError:
        return False
    assert data.startswith(b"".join(link.pack(*each) for each in frames))
    return True


@parser(b"[1,0]<stdout>:a\nmpirun\n[1,1]<stdout>:b" + RESULT_MARK + b"QU[1,1]<stdout>:JD\n[1,0]<stderr>:c")
def mpirun_output(data):
    output = MpiOutput(link.Kind.STDOUT, 2)
    for start in [*range(0, len(data), 11), len(data)]:
        assert all(each.rank in (link.MPIRUN, 0, 1) for each in output.feed(data[start : start + 11]))


@parser(b"line\n\r 1%\r 50%\r100%\r\nno end \xe2\x96\x88")
def rank_output(data):
    """Two ranks take turns."""
    for merger in (Log(), Screen(20)):
        pieces = [(start // 3 % 2, data[start : start + 3]) for start in range(0, len(data), 3)]
        written = b"".join(merger.feed(rank, b"[%d]" % rank, piece) for rank, piece in [*pieces, (0, b""), (1, b"")])
        if b"\r" not in data and isinstance(merger, Log):
            for rank in (0, 1):
                lines = [line[3:] for line in written.split(b"\n") if line.startswith(b"[%d]" % rank)]
                assert b"".join(lines) == b"".join(p for r, p in pieces if r == rank).replace(b"\n", b"")


_SIGNATURE = Signature(Kind.ALLGATHER, (TensorSpec("float32", 4, (-1, 3)),), root=1, names=("w",))


@parser(
    encode_post([Announcement("w", _SIGNATURE, b"\1\2", Stance.WAITS), Announcement(7, _SIGNATURE, refusal="no")]),
    refusals=HorovodInternalError,
)
def round_post(data):
    again = encode_post(decode_post(data))
    assert encode_post(decode_post(again)) == again


_IMAGES = encode(np.arange(24, dtype=np.uint8).reshape(2, 3, 4))


@parser(_IMAGES, gzip.compress(_IMAGES, mtime=0), encode(np.ones(3, np.float32)), refusals=DataError)
def idx_file(data):
    with as_file(data) as path:
        array = read_idx(path)
    values = array.astype(array.dtype.newbyteorder(">")).tobytes()
    assert values and (data.startswith(b"\x1f\x8b") or values == data[4 + 4 * array.ndim :])


def _checkpoint():
    with tempfile.TemporaryDirectory() as folder:
        checkpoint_file.write(Path(folder, "file"), packing.pack([np.arange(3), np.zeros(0), np.zeros(4)]))
        return Path(folder, "file").read_bytes()[: -hashlib.sha256().digest_size]


@parser(_checkpoint())
def checkpoint(data):
    """With a right checksum, or hardly any input would get past that. The pickle in it is never loaded."""
    outcomes = []
    with as_file(data + hashlib.sha256(data).digest()) as path:
        for look in (checkpoint_file.verify, checkpoint_file.read):
            try:
                outcomes.append(look(path) or "whole")
            except (checkpoint_file.DamagedError, checkpoint_file.NewerVersionError):
                outcomes.append(None)
    verified, packed = outcomes
    assert (verified is None) == (packed is None)
    if packed is not None:
        assert data[32 + 8 * len(packed.blocks) :] == b"".join([packed.outline, *map(bytes, packed.blocks)])
    return packed is not None
