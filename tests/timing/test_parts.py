"""The arithmetic, the file and the tables, without a job."""

import json

import pytest

from halay._request import Kind, Request, Signature, TensorSpec
from halay._timing import contents, tally, trace
from halay._timing.recorder import Books, Recorder
from halay._timing.reports import Report
from halay._timing.summary import summarize
from halay._timing.tally import Tally, Times
from halay._timing.trace_file import TraceFile

SPECS = (TensorSpec("float32", 4, (3, 10)), TensorSpec("float32", 4, (10,)), TensorSpec("float32", 4, (5,)))
GRADIENTS = Request(Signature(Kind.ALLREDUCE, SPECS, names=("weight", "bias", "unused")))


def test_gradients_that_travel_share_their_calls_time_by_bytes():
    sums = Tally(0.0)
    travelling = contents.travelling(contents.of_request(GRADIENTS), [b"\1\0\0", b"\1\1\0"])
    for _ in range(2):
        sums.add(travelling, "step", 2.0, 4.0)
    assert sums.costliest() == [("allreduce weight", 2, 240, 3.0, 6.0), ("allreduce bias", 2, 80, 1.0, 2.0)]


def test_a_bucket_is_dealt_out_to_the_tensors_in_it():
    recorder = Recorder(books := Books(tally=Tally(0.0)), "all")
    recorder.name_parts("bucket", {"weight": (2, 2), "bias": (1,)})
    recorder.begin(request := Request(Signature(Kind.ALLREDUCE, SPECS[2:])), "bucket")
    recorder.move([(request.signature, [b""], request)], bool)
    recorder.end(request)
    assert {cost.title: cost.size for cost in books.tally.costliest()} == {"allreduce weight": 16, "allreduce bias": 4}


def test_a_framework_that_awaits_a_call_is_blocked_unless_its_thread_runs():
    sums = Tally(0.0)
    sums.advance(1.0)
    sums.start(1.0)
    sums.awaited.add("first")
    sums.advance(3.0)
    sums.note_activity()
    sums.advance(11.0)
    sums.awaited.clear()
    sums.settle(ran_for=2.0)
    sums.advance(11.5)
    assert sums.times() == Times(computing=4.0, communicating=0.0, waiting=6.0, outside=1.0, tail=0.5)


def test_a_new_name_for_each_call_does_not_fill_the_memory(monkeypatch):
    monkeypatch.setattr(tally, "_MAX_TITLES", 64)
    sums, one = Tally(0.0), contents.of_message(True, SPECS[0], 1, 0)
    for step in range(1000):
        sums.add(one, f"loss{step}", 0.1, 0.0)
        sums.add(one, "steady", 0.2, 0.0)
        assert len(sums._costs) + len(sums._recent) <= 128
    assert sums.costliest()[0][:2] == ("send steady", 1000)


def test_the_round_of_a_call_from_before_the_trace_gets_no_mark():
    part = trace.Trace(1, trace.Identity(1, "rank 0", "here"), True, 0.0, 0.0)
    part.mark_cycle(1.0)
    part.begin(contents.of_request(GRADIENTS), 1, '"all"', 2.0)
    part.mark_cycle(3.0)
    assert [event["ts"] for event in map(json.loads, part.take(4.0)) if event["name"] == "CYCLE_START"] == [3e6]


def test_whole_calls_are_left_out_and_counted_if_nobody_takes_the_events(monkeypatch):
    monkeypatch.setattr(trace, "MAX_CHARACTERS", 5000)
    part = trace.Trace(1, trace.Identity(1, "rank 0", "here"), False, 0.0, 0.0)
    for number in range(100):
        if lane := part.begin(contents.of_request(GRADIENTS), number, '"all"', 1.0):
            part.end(lane, "", 1.0)
    events = [json.loads(line) for line in part.take(2.0)]
    kept = sum(event.get("cat") == "call" for event in events)
    assert 0 < kept < 20
    assert sum(event["ph"] == "E" for event in events) == 2 * kept
    assert events[-1]["name"].startswith(f"{100 - kept} calls were left out")


@pytest.mark.parametrize("cut", range(1, 14))
def test_the_next_writer_mends_a_write_that_was_cut_short(tmp_path, cut):
    path = tmp_path / "t.json"
    first = TraceFile(str(path), 5.0)
    first.add(b'{"n":1}\n{"n":222222}\n')
    first.close()
    path.write_bytes(path.read_bytes()[:-cut])
    second = TraceFile(str(path), 9.0, is_continued=True)
    second.add(b'{"n":3}\n')
    assert (second.origin, json.loads(path.read_text())[1:]) == (5.0, [{"n": 1}, {"n": 3}])


def test_a_new_timeline_replaces_an_old_one(tmp_path):
    path = tmp_path / "t.json"
    TraceFile(str(path), 5.0).add(b'{"n":1}\n')
    assert TraceFile(str(path), 9.0).origin == 9.0
    assert len(json.loads(path.read_text())) == 1


@pytest.mark.parametrize("old", ["", "\n", '[\n{"p', '[\n{"name": "process_name", "ph": "M", "pid": 0, "args": {'])
def test_a_trace_that_was_cut_short_is_replaced(tmp_path, old):
    (path := tmp_path / "t.json").write_text(old)
    TraceFile(str(path), 9.0)
    assert [event["name"] for event in json.loads(path.read_text())] == ["timeline"]


@pytest.mark.parametrize("is_continued", [False, True])
@pytest.mark.parametrize("other", [b"import torch\n", b'[{"label": 1}]', b"[train]\nrate = 1\n", b"PK\3\4\xff"])
def test_any_other_file_is_kept(tmp_path, other, is_continued):
    (path := tmp_path / "train.py").write_bytes(other)
    with pytest.raises(ValueError, match=r"train\.py on .* is not a timeline"):
        TraceFile(str(path), 9.0, is_continued)
    assert path.read_bytes() == other


def test_many_ranks_give_a_short_table():
    reports = {rank: Report(f"node{rank // 8}.test", Times(1.0, 1.0, 8.0, 0.0, 0.0), []) for rank in range(1000)}
    reports[617] = Report("slow.test", Times(9.0, 1.0, 0.0, 0.0, 0.0), [])
    del reports[3]
    lines = summarize(reports, 1000, has_failed=False).splitlines()
    assert len(lines) == 12
    assert lines[2].split()[:2] == ["617", "slow.test"]
    assert lines[7].split()[:4] == ["992", "more", "(mean)", "1.000"]
    assert lines[-2:] == [
        "  Nothing was heard from rank 3.",
        "  The slowest is rank 617 (slow.test): it computed for 90% of the time, and the others for 10%.",
    ]
