"""The words of a report, and the frames that it shows."""

from halay._diagnosis import stacks
from halay._diagnosis.account import Account, OpenCall, StackFrame, State
from halay._diagnosis.report import describe_absent, diagnose

ALL = "the global process set"
CALL = OpenCall("allreduce #1", ALL)


def accounts(*calls):
    return {
        rank: Account(
            rank, "a", State.WAITING if call and call.is_blocking else State.RUNNING, calls=[call] * bool(call)
        )
        for rank, call in enumerate(calls)
    }


def test_a_rank_that_has_joined_or_has_started_the_call_is_not_missing():
    job = accounts(CALL, OpenCall("join", ALL), CALL._replace(is_blocking=False), OpenCall("other", ALL, False), None)
    diagnosis = diagnose(CALL, 0, job)
    assert diagnosis.missing == [3, 4]
    assert "rank 3 (a): slow: in no collective, but has started other of the global" in diagnosis.details


def test_the_same_name_on_another_set_is_another_call():
    diagnosis = diagnose(CALL, 0, accounts(CALL, OpenCall(CALL.name, "process set 1 (ranks 1, 2)")))
    assert diagnosis.missing == [1] and "different collective: allreduce #1 of process set 1" in diagnosis.details


def test_the_lowest_rank_that_is_overdue_speaks_for_its_set():
    overdue = CALL._replace(overdue_for="rank 4")
    job = accounts(OpenCall("x", "process set 1", overdue_for="rank 4"), CALL, overdue, overdue, None)
    assert [diagnose(CALL, rank, job).is_speaker for rank in (2, 3)] == [True, False]


def test_only_a_suspect_that_cannot_be_asked_is_taken_on_trust():
    diagnosis = diagnose(CALL, 0, accounts(CALL, CALL), suspects=[1, 7])
    assert diagnosis.missing == [7] and "rank 7: cannot be asked" in diagnosis.details
    assert "it is the transfer" in diagnose(CALL, 0, accounts(CALL, CALL), suspects=[1]).details


def test_a_large_job_has_a_short_report_with_the_odd_one_first():
    job = accounts(CALL, *[None] * 4000)
    for rank in range(1, 4001):
        job[rank] = job[rank]._replace(
            host=f"n{rank // 8}", stack=[StackFrame("t.py", 99 if rank == 777 else rank % 20, "f")]
        )
    lines = diagnose(CALL, 0, job).details.splitlines()
    assert len(lines) < 20 and lines[1] == "  rank 777 (n97): slow: in no collective"
    assert max(map(len, lines)) < 200


def test_absent_workers_go_by_their_numbers():
    assert describe_absent([Account(7, "b", State.BUSY, rank=1)]).startswith("\n  worker 7 (b): slow: in a long call")


def test_a_stack_has_the_scripts_frames_and_the_library_that_they_are_in():
    dump = rb"""Thread 0x01 (most recent call first):
  File "/home/u/helper.py", line 1 in other

Current thread 0x02 (most recent call first):
  File "/env/lib/python3.11/site-packages/torch/data.py", line 9 in fetch
  File "/env/lib/python3.11/site-packages/torch/data.py", line 5 in __next__
  File "/home/u/\xe7al\u0131\u015f.py", line 7 in train
  File "<frozen runpy>", line 88 in _run_code
"""
    assert stacks.locate(stacks.read_threads(dump)) == [
        StackFrame("/home/u/çal\u0131ş.py", 7, "train"),
        StackFrame("/env/lib/python3.11/site-packages/torch/data.py", 9, "fetch"),
    ]
    assert stacks.locate(stacks.read_threads(b"")) == []
