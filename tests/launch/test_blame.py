import pytest

from halay._config import Placement
from halay._launch.blame import Exit, find_failure, tail

PLACEMENTS = [Placement(rank, hostname="a.test") for rank in range(3)]
TRACEBACK = b"Traceback (most recent call last):\n  File x\nValueError: bad\n"


@pytest.mark.parametrize(
    ("exits", "code", "verdict"),
    [
        ([Exit(2, 0), Exit(1, 3), Exit(0, 4)], 3, "rank 1 (a.test) exited with code 3"),
        ([Exit(1, -11), Exit(0, -15, stopped=True)], 139, "rank 1 (a.test) was killed by SIGSEGV"),
        ([Exit(0, 1, lost=1), Exit(1, 1, lost=2), Exit(2, 7)], 7, "rank 2 (a.test) exited with code 7"),
        ([Exit(0, 5, lost=1), Exit(1, 6, lost=0)], 6, "rank 1 (a.test) exited with code 6"),
        ([Exit(1, 0), Exit(0, 1, lost=1)], 1, "rank 1 (a.test) exited with code 0 while rank 0 waited"),
        ([Exit(0, 1, lost=1), Exit(1, -9, stopped=True)], 1, "rank 1 (a.test) left the job, but did not"),
    ],
)
def test_the_cause_is_blamed(exits, code, verdict):
    failure = find_failure(exits, PLACEMENTS, {})
    assert failure.code == code
    assert failure.text.startswith(verdict)


def test_a_rank_that_was_told_to_stop_has_not_failed():
    assert find_failure([Exit(0, 0), Exit(1, 1, stopped=True)], PLACEMENTS, {}) is None


def test_a_rank_that_hangs_after_raising_is_the_one_quoted():
    exits = [Exit(0, 1, lost=1), Exit(1, -9, stopped=True)]
    assert "ValueError: bad" in find_failure(exits, PLACEMENTS, {0: b"lost a peer\n", 1: TRACEBACK}).text


def test_the_tail_is_the_last_traceback_or_a_few_lines():
    assert tail(TRACEBACK + b"noise\n" + TRACEBACK) == TRACEBACK.decode().splitlines()
    assert tail(b"1\n2\n3\n\n4\n\xff\n\r10%\r20%") == ["2", "3", "4", "\N{REPLACEMENT CHARACTER}", "20%"]
