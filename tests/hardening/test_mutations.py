"""Every parser is given valid input with a few changes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.hardening.parsers import PARSERS

_AWKWARD = [b"\0", b"\xff" * 8, b"0", b"-1", b"9" * 30, b"9" * 5000, b"1e999", b"[" * 5000, b"null", "²٣".encode()]
_PIECES = st.binary(max_size=3) | st.sampled_from([*_AWKWARD, *(bytes([each]) for each in b"[]{}(),:=@%#-*&!\"' \r\n")])
# Where, how many bytes go, and what comes in their place.
_EDITS = st.lists(st.tuples(st.integers(0, 999), st.sampled_from([0, 1, 2, 8, None]), _PIECES), min_size=1, max_size=3)


@pytest.mark.parametrize("name", PARSERS)
def test_the_samples_are_valid(name):
    assert all(map(PARSERS[name].check, PARSERS[name].samples))


@pytest.mark.parametrize("name", PARSERS)
@settings(max_examples=120)
@given(sample=st.integers(0, 99), edits=_EDITS)
def test_changed_input_is_read_safely_or_refused(name, sample, edits):
    check, samples = PARSERS[name]
    data = bytearray(samples[sample % len(samples)])
    for place, length, piece in edits:
        start = place % (len(data) + 1)
        data[start : start + (len(piece) if length is None else length)] = piece
    check(bytes(data))
