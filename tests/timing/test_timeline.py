"""start_timeline() and stop_timeline(), and what a timeline says of each kind of call."""

import os
import time

import numpy as np
import pytest

import halay.numpy as hvd
from halay._runtime import current
from tests.launch.jobs import wait_until
from tests.timing.traces import Timeline, is_unfinished

ONES = np.ones(3, "float32")


def everyone():
    return [f"rank {rank}" for rank in range(hvd.size())]


def finish(path):
    """Only rank 0 gets the timeline."""
    hvd.stop_timeline()
    return None if hvd.rank() else Timeline(path)


def init_with(ranks=None, **variables):
    rank = hvd.rank()
    hvd.shutdown()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items() if ranks is None or rank in ranks else ():
            patch.setenv(name, str(value))
        hvd.init()


@pytest.mark.ranks(1, 3)
@pytest.mark.transports
def test_each_call_has_its_name_kind_bytes_and_two_phases(tmp_path):
    rank, size = hvd.rank(), hvd.size()
    hvd.start_timeline(tmp_path / "t.json")
    assert hvd.allreduce(np.ones((2, 5), "float32"), name='a "b"\n', op=hvd.Sum).tolist() == [[size] * 5] * 2
    hvd.allgather(np.ones((rank + 1, 4), "int16"))
    hvd.broadcast(ONES, 0, name="é" * 5000)
    hvd.alltoall(np.ones(2 * size))
    hvd.reducescatter(np.ones(size))
    hvd.barrier()
    hvd.join()
    if timeline := finish(tmp_path / "t.json"):
        assert sorted(timeline.calls) == everyone()
        for number, process in enumerate(everyone()):
            calls = timeline.calls[process]
            assert [(call.args["kind"], call.args["bytes"]) for call in calls] == [
                *[("allreduce", 40), ("allgather", 8 * (number + 1)), ("broadcast", 12), ("alltoall", 16 * size)],
                *[("reducescatter", 8 * size), ("barrier", 0), ("join", 0)],
            ]
            assert calls[0].name == 'allreduce.a "b"?'
            assert calls[0].args.items() >= {"dtype": "float32", "shape": "[2, 5]", "op": "Sum"}.items()
            for call in calls:
                kind = call.args["kind"].upper()
                assert [phase.name for phase in call.phases] == [f"NEGOTIATE_{kind}", kind]
                assert call.end is not None


@pytest.mark.ranks(3)
@pytest.mark.transports("memory", "gloo")
def test_the_wait_for_a_late_rank_is_apart_from_the_transfer(tmp_path):
    path = tmp_path / "t.json"
    hvd.start_timeline(path)
    for name, call in [
        ("allreduce.direct", lambda: hvd.allreduce(ONES, name="direct")),
        ("allreduce.later", lambda: hvd.synchronize(hvd.allreduce_async(ONES, name="later"))),
    ]:
        if hvd.rank() == 2:
            wait_until(lambda name=name: is_unfinished(path, "rank 0", name) and is_unfinished(path, "rank 1", name))
        call()
    if timeline := finish(path):
        for name in ("allreduce.direct", "allreduce.later"):
            *early, late = (timeline.call(process, name) for process in everyone())
            assert all(call.start < late.start < call.phases[1].start for call in early)


@pytest.mark.ranks(3)
@pytest.mark.transports("memory", "gloo")
def test_results_keep_their_bits(tmp_path):
    inputs = [np.random.default_rng(hvd.rank()).normal(size=count).astype("float32") for count in (100, 2**18)]
    plain = [hvd.allreduce(each).tobytes() for each in inputs]
    hvd.start_timeline(tmp_path / "t.json")
    assert [hvd.allreduce(each).tobytes() for each in inputs] == plain
    if timeline := finish(tmp_path / "t.json"):
        assert timeline.names("rank 0") == ["allreduce"] * 2


@pytest.mark.ranks(3)
def test_process_sets_messages_overlapping_calls_and_errors(tmp_path):
    rank, before = hvd.rank(), hvd.add_process_set([0, 2])
    hvd.start_timeline(tmp_path / "t.json")
    after = hvd.add_process_set([1, 2])
    for name, members in (("before", before), ("after", after)):
        if members.included():
            hvd.allreduce(ONES, name=name, process_set=members)
    for handle in [hvd.allreduce_async(ONES, name=f"x{(index + rank) % 5}") for index in range(5)]:
        hvd.synchronize(handle)
    if rank:
        (hvd.send if rank == 1 else hvd.recv)(np.ones(2**18), 3 - rank, tag=7)
    with pytest.raises(hvd.MismatchError):
        hvd.allreduce(np.ones(rank + 1), name="bad")
    if timeline := finish(tmp_path / "t.json"):
        assert timeline.call("rank 2", "allreduce.before").args["set"] == "process set 1 (ranks 0, 2)"
        assert timeline.call("rank 1", "allreduce.after").args["set"] == "process set 2 (ranks 1, 2)"
        assert "allreduce.after" not in timeline.names("rank 0")
        for process in everyone():
            assert all(timeline.call(process, f"allreduce.x{index}").end for index in range(5))
            assert "has shape (1,)" in timeline.call(process, "allreduce.bad").args["error"]
        send, receive = timeline.call("rank 1", "send"), timeline.call("rank 2", "recv")
        assert [send.args[key] for key in ("peer", "tag", "bytes")] == [2, 7, 2**21]
        assert receive.args["peer"] == 1
        assert 0 < send.phases[1].seconds <= receive.phases[1].seconds + 1e-6


@pytest.mark.ranks(2)
def test_starting_again_and_twice_and_with_a_name_for_each_rank(tmp_path):
    hvd.stop_timeline()
    for number, marks_cycles in enumerate([True, False, True, False]):
        path = tmp_path / f"{number}-{hvd.rank()}.json"
        hvd.start_timeline(str(path), mark_cycles=marks_cycles)
        hvd.allreduce(ONES, name=f"first{number}")
        hvd.start_timeline(str(path), mark_cycles=marks_cycles)
        hvd.allreduce(ONES, name="second")
        if number != 1:  # The next start ends that one.
            hvd.stop_timeline()
    hvd.stop_timeline()
    assert sorted(os.listdir(tmp_path)) == [f"{number}-0.json" for number in range(4)]
    for number in range(4) if hvd.rank() == 0 else ():
        timeline = Timeline(tmp_path / f"{number}-0.json")
        assert "start_time_since_epoch_in_micros" in timeline.text
        for process in everyone():
            assert timeline.names(process) == [f"allreduce.first{number}", "allreduce.second"]
            assert timeline.marks[process].count("CYCLE_START") == (0 if number % 2 else 2)
    wait_until(lambda: current.session.engines[0].recorder is None)


@pytest.mark.ranks(3)
@pytest.mark.transports("memory", "gloo")
def test_with_dynamic_rank_0_starts_and_stops_all(tmp_path):
    init_with(ranks=[0], HOROVOD_TIMELINE="DYNAMIC")
    assert current.session.engines[0].recorder is None
    hvd.allreduce(ONES, name="before")
    if hvd.rank() == 0:
        hvd.start_timeline(tmp_path / "t.json")
    hvd.barrier()
    hvd.allreduce(ONES, name="during")
    if hvd.rank() == 0:
        timeline = finish(tmp_path / "t.json")
        assert all(timeline.call(process, "allreduce.during").end for process in everyone())
        assert "before" not in timeline.text
    hvd.barrier()
    assert current.session.engines[0].recorder is None
    assert not os.path.exists("DYNAMIC")


@pytest.mark.ranks(2)
def test_the_variable_is_read_by_init_and_a_second_session_adds_to_the_file(tmp_path):
    path = tmp_path / "t.json"
    for name in ("one", "two"):
        init_with(HOROVOD_TIMELINE=path, HOROVOD_TIMELINE_MARK_CYCLES=1)
        hvd.allreduce(ONES, name=name)
    init_with()
    timeline = Timeline(path)
    for process in everyone():
        assert timeline.names(process) == ["allreduce.one", "allreduce.two"]
        assert timeline.marks[process] == [f"{process} of 2", "CYCLE_START"] * 2


@pytest.mark.ranks(2)
def test_bad_calls_say_what_is_wrong_and_leave_the_timeline_usable(tmp_path):
    rank, missing = hvd.rank(), tmp_path / "missing" / "t.json"
    with pytest.raises(ValueError, match=f"cannot write the timeline to {missing} on .*: No such file"):
        init_with(HOROVOD_TIMELINE=missing)
    for call in (lambda: hvd.start_timeline(missing), hvd.stop_timeline):
        with pytest.raises(ValueError, match="has not been initialized"):
            call()
    hvd.init()
    with pytest.raises(ValueError, match="needs the name of a file"):
        hvd.start_timeline("")
    if rank == 0:
        with pytest.raises(ValueError, match="Is a directory"):
            hvd.start_timeline(tmp_path)
        hvd.start_timeline(tmp_path / "t.json")
    else:  # It counts two starts, where rank 0 has made one.
        hvd.start_timeline(tmp_path)
        wait_until((tmp_path / "t.json").exists)
        time.sleep(0.05)
        hvd.start_timeline(tmp_path / "t.json")
    hvd.allreduce(ONES, name="x")
    # Rank 0 stops as soon as the call has ended on both, and the other is still recording then.
    (tmp_path / f"ended on {rank}").touch()
    wait_until((tmp_path / ("stopped" if rank else "ended on 1")).exists)
    if timeline := finish(tmp_path / "t.json"):
        (tmp_path / "stopped").touch()
        assert [timeline.names(process) for process in everyone()] == [["allreduce.x"]] * 2
