"""The pure parts of the transport between hosts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from halay._request import LAYOUT, REDUCIBLE_DTYPES, ReduceOp
from halay._transport.between import posts
from halay._transport.between.chunks import cut
from halay._transport.between.wide import narrow_again


@given(st.lists(st.lists(st.sampled_from([b"", b"a", b"bc"]), min_size=1), min_size=1), st.randoms())
def test_posts_survive_any_merging(by_host, random):
    flat = [post for host in by_host for post in host]
    tables = [posts.encode(host, sum(map(len, by_host[:number]))) for number, host in enumerate(by_host)]
    while len(tables) > 1:
        first = random.randrange(len(tables) - 1)
        tables[first : first + 3] = [posts.merge(tables[first : first + 3])]
    order = random.sample(range(len(flat)), len(flat))
    decoded = posts.decode(tables[0], order)
    assert [decoded[member] for member in order] == flat


@given(st.lists(st.tuples(st.sampled_from(["int8", "float32", "complex128"]), st.integers(0, 300))), st.integers(1, 40))
def test_chunks_cover_every_element_once_and_split_none(tensors, lines):
    sizes = [np.dtype(dtype).itemsize * count for dtype, count in tensors]
    codes = [REDUCIBLE_DTYPES.index(dtype) for dtype, _ in tensors]
    layouts = b"".join(LAYOUT.pack(size, code, ReduceOp.Sum, 1, 1) for size, code in zip(sizes, codes, strict=True))
    covered = [0] * len(tensors)
    for chunk in cut(layouts, 16 * lines, (2, 1)):
        filled = 0
        pieces = zip(LAYOUT.iter_unpack(chunk.layouts), chunk.tensors, chunk.offsets, chunk.positions, strict=True)
        for (size, code, *_), tensor, offset, position in pieces:
            assert (offset, position, code) == (covered[tensor], filled, codes[tensor])
            assert size % np.dtype(tensors[tensor][0]).itemsize == 0
            covered[tensor] += size
            filled += size
        assert filled == chunk.size <= 16 * lines
    assert covered == sizes


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "uint64"])
@given(data=st.data())
def test_a_wide_sum_narrows_as_exact_arithmetic_would(dtype, data):
    limits = np.iinfo(dtype)
    values = data.draw(st.lists(st.integers(limits.min, limits.max), min_size=1, max_size=7))
    total, count = sum(values), len(values)
    halves = [sum(value >> 32 for value in values), sum(value & 0xFFFFFFFF for value in values)]
    sums = np.array([halves if limits.bits == 64 else [total]], np.int64)
    assert narrow_again(sums, np.dtype(dtype), 1, count).item() == abs(total) // count * (-1 if total < 0 else 1)
    scaled = min(max(int(float(total) * -0.75), limits.min), limits.max)
    assert narrow_again(sums, np.dtype(dtype), -0.75, 1).item() == scaled
