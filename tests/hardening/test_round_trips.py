"""What is written is read back the same, however it is spelled or cut into pieces."""

import socket
from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from halay._control.messages import StreamReader, frame
from halay._demo.idx import read_idx
from halay._elastic import checkpoint_file, packing
from halay._launch import link
from halay._launch.hostfile import parse_hostfile
from halay._launch.hosts import Host, parse_hosts
from halay._launch.node_list import expand_node_list
from halay._plan.posts import Announcement, Stance, decode_post, encode_post
from halay._request import Kind, ReduceOp, Signature, TensorSpec
from halay._timing import talk
from halay._transport.between import posts
from tests.demo.idx_files import encode
from tests.hardening.parsers import as_file

few = settings(max_examples=30)

_HOSTS = st.builds(
    Host,
    st.sampled_from(["a", "slots", "rank", "gpu_1.test", "10.0.0.1", "fd00::1:2", "fe80::1%eth0", "7"]),
    st.integers(1, 999_999_999),
    st.sampled_from([None, "me", "me@realm.test"]),
    st.none(),
)
_FORMS = ["{entry}:{slots}", "{entry} slots={slots}", "\t{entry}  CPU = {slots} # b:2", "{entry} max-slots={slots}//"]
_JSON = st.recursive(st.none() | st.integers() | st.floats(allow_nan=False) | st.text(), st.lists, max_leaves=5)


def entry(host):
    return f"{host.user}@" * bool(host.user) + (f"[{host.name}]" if ":" in host.name else host.name)


def cut(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@few
@given(st.lists(_HOSTS, min_size=1))
def test_host_lists(hosts):
    assert parse_hosts(", ".join(f"{entry(host)}:{host.slots}" for host in hosts)) == hosts


@few
@given(st.lists(st.tuples(_HOSTS, st.sampled_from(_FORMS)), min_size=1), st.sampled_from(["\n", "\r\n", "\r", "\n\n"]))
def test_hostfiles(lines, ending):
    slots = Counter()
    for host, _ in lines * 2:
        slots[host._replace(slots=0)] += host.slots
    text = ending.join(form.format(entry=entry(host), slots=host.slots) for host, form in lines * 2)
    assert parse_hostfile(text, "hosts") == [host._replace(slots=count) for host, count in slots.items()]


@few
@given(st.lists(st.tuples(st.integers(0, 1200), st.integers(0, 12), st.integers(1, 5)), min_size=1, max_size=4))
def test_node_lists(spans):
    text = ",".join(f"{first:0{width}}-{first + more:0{width}}" for first, more, width in spans)
    numbers = [str(n).zfill(width) for first, more, width in spans for n in range(first, first + more + 1)]
    assert expand_node_list(f"r[1-2]n[{text}]") == [f"r{rack}n{n}" for rack in (1, 2) for n in numbers]


@few
@given(st.lists(st.dictionaries(st.text(), _JSON, max_size=3), max_size=3), st.sampled_from(["", "é", "\udcff"]))
def test_control_messages(messages, secret):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b"".join(frame(message, secret) for message in messages))
        for message in messages:
            reader = StreamReader()
            while (read := reader.read(ours, secret)) is None:
                pass
            assert read == message


@few
@given(st.lists(st.tuples(st.sampled_from(link.Kind), st.integers(0, 2**32 - 1), st.binary())), st.integers(1, 40))
def test_launcher_frames(frames, size):
    reader, stream = link.FrameReader(), b"".join(link.pack(*each) for each in frames)
    assert [each for piece in cut(stream, size) for each in reader.feed(piece)] == frames


@few
@given(st.lists(st.builds(talk.Frame, st.sampled_from(talk.Word), st.integers(0, 99), st.binary())), st.integers(1, 40))
def test_timeline_frames(frames, size):
    buffer, read = bytearray(), []
    for piece in cut(b"".join(each.pack() for each in frames), size):
        buffer += piece
        read += talk.take_frames(buffer)
    assert (read, buffer) == (frames, b"")


_SIGNATURES = st.builds(
    Signature,
    st.sampled_from(Kind),
    st.lists(st.builds(TensorSpec, st.just("int8"), st.just(1), array_shapes(min_dims=0, min_side=0))).map(tuple),
    st.sampled_from(ReduceOp),
    st.floats(),
    names=st.lists(st.text(), max_size=2).map(tuple),
    note=st.text(),
)
_LABELS = st.none() | st.integers(0) | st.text()


@few
@given(st.lists(st.builds(Announcement, _LABELS, _SIGNATURES, st.binary(), st.sampled_from(Stance)), max_size=3))
def test_round_posts(announcements):
    def comparable(each):
        return each._replace(signature=(each.signature.digest, each.signature.layouts[:16], each.signature.tensors))

    assert list(map(comparable, decode_post(encode_post(announcements)))) == list(map(comparable, announcements))


@few
@given(st.lists(st.lists(st.sampled_from([b"", b"a", b"bb"]), min_size=1), min_size=1), st.randoms())
def test_posts_between_hosts(hosts, random):
    flat = [post for host in hosts for post in host]
    order = random.sample(range(len(flat)), len(flat))
    tables = [posts.encode(host, sum(map(len, hosts[:number]))) for number, host in enumerate(hosts)]
    decoded = posts.decode(posts.merge([tables[0], posts.merge(tables[1:])]), order)
    assert [decoded[member] for member in order] == flat


@few
@given(arrays(st.sampled_from(["u1", "i4", "f4"]), array_shapes(max_dims=8, max_side=2)))
def test_idx_files(array):
    with as_file(encode(array)) as path:
        np.testing.assert_array_equal(read_idx(path), array, strict=True)


_DTYPES = st.sampled_from(["?", "u1", ">i4", "f2", "c16", "U2", "M8[s]", "i1,f8"]).map(np.dtype)


@few
@given(st.lists(arrays(_DTYPES, array_shapes(min_dims=0, min_side=0, max_side=3)), max_size=4), _JSON)
def test_checkpoints(tmp_path_factory, values, plain):
    path, values = tmp_path_factory.mktemp("checkpoint") / "file", [each.T for each in values]
    checkpoint_file.write(path, packing.pack((values, plain)))
    read, read_plain = packing.unpack(checkpoint_file.read(path))
    assert read_plain == plain
    assert [(a.dtype, a.shape, a.tobytes()) for a in read] == [(a.dtype, a.shape, a.tobytes()) for a in values]
