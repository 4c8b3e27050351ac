"""Checkpoints: the file, the folder, and resuming through elastic.run."""

import contextlib
import errno
import io
import itertools
import os
import shutil
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import halay.numpy as hvd
from halay._config import read_checkpointing
from halay._elastic import checkpoint_file, checkpoints, loop, packing
from halay._elastic.checkpoint_folder import KEPT, Folder
from halay.numpy.elastic import ObjectState, State

FIXTURES = Path(__file__).with_name("fixtures")


@contextlib.contextmanager
def new_job(folder, seconds=1000):
    """Gives what is printed. As in a new process, states are counted from 1."""
    variables = {"HALAY_CHECKPOINT_DIR": str(folder), "HALAY_CHECKPOINT_SECONDS": str(seconds)}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(loop, "_state_numbers", itertools.count(1)),
        contextlib.redirect_stderr(io.StringIO()) as printed,
    ):
        yield printed
    hvd.barrier()


@hvd.elastic.run
def count(state, end):
    """Returns the step at which it began."""
    began = state.step
    while state.step < end:
        state.step += 1
        state.weights += state.step
        state.commit()
    return began


def counter():
    return ObjectState(step=0, weights=np.zeros(3))


def leave_checkpoints(folder, *commits):
    with new_job(folder):
        state = counter()
        for commit in commits:
            count(state, commit)
    return sorted(folder.glob("*.ckpt"))


def on_rank_0(action):
    hvd.barrier()
    if hvd.rank() == 0:
        action()
    hvd.barrier()


def tear(*paths):
    on_rank_0(lambda: [os.truncate(path, 100) for path in paths])


def commits_in(folder, pattern="state*"):
    return sorted(int(path.name.split("-")[1].removeprefix("commit")) for path in folder.glob(pattern))


def test_every_cut_and_every_changed_byte_is_found(tmp_path):
    path = tmp_path / "file"
    checkpoint_file.write(path, packing.pack([np.arange(3), np.zeros(0), "text"]))
    whole = path.read_bytes()
    assert packing.unpack(checkpoint_file.read(path))[0].tolist() == [0, 1, 2]
    cut = [whole[:length] for length in range(len(whole))]
    changed = [whole[:at] + bytes([whole[at] ^ 0x82]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in (*cut, *changed, whole + b"\0"):
        path.write_bytes(damaged)
        for look in (checkpoint_file.read, checkpoint_file.verify):
            with pytest.raises(checkpoint_file.DamagedError):
                look(path)


def test_a_file_is_on_disk_before_it_has_its_name(tmp_path):
    seen = []
    with mock.patch("os.fsync", lambda _: seen.append([path.suffix for path in tmp_path.iterdir()])):
        Folder(tmp_path, 1).add(1, packing.pack(None))
    assert seen == [[".partial"], [".ckpt"]]


def test_a_late_writer_removes_nothing_newer_and_a_damaged_file_is_kept(tmp_path, capsys):
    folder, packed = Folder(tmp_path, 1), packing.pack(None)
    (tmp_path / "state1-commit0000000001-dead.partial").touch()
    (tmp_path / "state1-commit0000000002-torn.ckpt").touch()
    for commit in (9, 10, 11, 100, 5, 5):
        folder.add(commit, packed)
    assert [entry.commit for entry in folder.entries()] == [100, 11, 10, 5, 5]
    assert [path.name for path in tmp_path.glob("*[dl]")] == ["state1-commit0000000002-torn.ckpt.damaged"]
    assert "is cut short" in capsys.readouterr().err


@pytest.mark.ranks(2)
def test_version_1_stays_readable(tmp_path):
    on_rank_0(lambda: shutil.copytree(FIXTURES / "numpy", tmp_path, dirs_exist_ok=True))
    with new_job(tmp_path):
        assert count(state := counter(), 5) == 4
    assert state.weights.tolist() == [15] * 3


@pytest.mark.ranks(2)
def test_a_few_are_kept_and_the_newest_is_resumed(tmp_path):
    leave_checkpoints(tmp_path, 1, 2, 3, 9, 10)
    assert commits_in(tmp_path) == [1, 2, 3, 9, 10][-KEPT:]
    resets, state = [], counter()
    state.register_reset_callbacks([lambda: resets.append(hvd.size())])
    with new_job(tmp_path):
        assert count(state, 12) == 10
    assert (state.weights.tolist(), resets, commits_in(tmp_path)[-1]) == ([78] * 3, [2], 12)


@pytest.mark.ranks(2)
def test_several_states_keep_apart(tmp_path):
    for expected in ([0, 0], [5, 2]):
        with new_job(tmp_path):
            assert [count(counter(), 5), count(counter(), 2)] == expected


@pytest.mark.ranks(2)
def test_training_goes_on_during_a_write_and_does_not_change_it(tmp_path):
    has_trained, write = threading.Event(), checkpoint_file.write

    def write_late(path, packed):
        assert has_trained.wait(100)
        write(path, packed)

    @hvd.elastic.run
    def train(state):
        count.__wrapped__(state, 4)
        has_trained.set()

    with new_job(tmp_path, seconds=0), mock.patch.object(checkpoint_file, "write", write_late):
        train(counter())
    assert commits_in(tmp_path) == [1, 4]
    on_rank_0(lambda: max(tmp_path.glob("state*")).unlink())
    with new_job(tmp_path):
        assert count(state := counter(), 0) == 1
    assert state.weights.tolist() == [1] * 3


@pytest.mark.ranks(2)
def test_the_interval_is_kept(tmp_path):
    state, finish = counter(), checkpoints.Checkpoints._finish_writing
    clock = mock.Mock(monotonic=lambda: 10.0 * state.step)
    offer = checkpoints.Checkpoints.offer
    with (
        new_job(tmp_path, seconds=30),
        mock.patch.object(checkpoints, "time", clock),
        mock.patch.object(checkpoints.Checkpoints, "offer", lambda self, commit: (offer(self, commit), finish(self))),
    ):
        count(state, 8)
    assert commits_in(tmp_path) == [3, 6, 8]


@pytest.mark.ranks(2)
def test_a_torn_checkpoint_falls_back_and_is_set_aside(tmp_path):
    newest = leave_checkpoints(tmp_path, 1, 2, 3)[-1]
    tear(newest)
    with new_job(tmp_path) as printed:
        assert count(counter(), 3) == 2
    assert printed.getvalue().count("is cut short") == (hvd.rank() == 0)
    assert Path(f"{newest}.damaged").stat().st_size == 100
    assert commits_in(tmp_path, "*.ckpt") == [1, 2, 3]


@pytest.mark.ranks(2)
def test_a_job_never_starts_afresh_over_damaged_checkpoints(tmp_path):
    paths = leave_checkpoints(tmp_path, 1, 2)
    tear(*paths)
    for _ in range(2):
        with new_job(tmp_path), pytest.raises(RuntimeError, match="Every checkpoint is damaged"):
            count(counter(), 3)
    assert sorted(tmp_path.glob("state*")) == paths


@pytest.mark.ranks(2)
def test_a_newer_version_is_refused_and_left_alone(tmp_path):
    leave_checkpoints(tmp_path, 1)
    with mock.patch.object(checkpoint_file, "VERSION", 2):
        paths = leave_checkpoints(tmp_path, 2)
    with new_job(tmp_path), pytest.raises(RuntimeError, match=r"format version 2.*Upgrade Halay"):
        count(counter(), 3)
    assert sorted(tmp_path.glob("state*")) == paths


@pytest.mark.ranks(2)
def test_a_checkpoint_of_another_script_is_refused(tmp_path):
    leave_checkpoints(tmp_path, 1)
    for state, text in [
        (ObjectState(step=0, weights=np.zeros(4)), r'"weights" has shape \(4,\) here, and \(3,\) there'),
        (ObjectState(step=0, w=np.zeros(3)), "'w' only here, and 'weights' only there"),
    ]:
        with new_job(tmp_path), pytest.raises(RuntimeError, match=text):
            count(state, 3)


@pytest.mark.ranks(3)
@pytest.mark.transports("gloo")
def test_the_newest_is_found_on_any_host(tmp_path):
    paths = leave_checkpoints(tmp_path / "old", 1, 2, 3)
    own = tmp_path / f"host{hvd.rank() // 2}"
    if hvd.local_rank() == 0:
        own.mkdir()
        for path in paths[:1] if hvd.rank() == 0 else paths[1:]:
            shutil.copy(path, own)
    if hvd.rank() == 2:
        os.truncate(own / paths[2].name, 100)
    hvd.barrier()  # The job would make the folder too.
    with new_job(own):
        assert count(state := counter(), 0) == 2
    assert state.weights.tolist() == [3] * 3
    assert commits_in(tmp_path / "host1", "*.damaged") == [3]


@pytest.mark.ranks(2)
def test_an_unwritable_folder_is_an_error_at_the_start():
    with new_job(Path(__file__) / "folder"), pytest.raises(RuntimeError, match="is not writable"):
        count(counter(), 1)


@pytest.mark.ranks(2)
def test_a_full_disk_warns_and_training_goes_on(tmp_path):
    leave_checkpoints(tmp_path, 1)
    with new_job(tmp_path, seconds=0) as printed:
        with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
            count(state := counter(), 50)
        hvd.barrier()
        assert commits_in(tmp_path) == [1]
        count(state, 51)
    assert commits_in(tmp_path) == [1, 51]
    if hvd.rank() == 0:
        assert 1 <= printed.getvalue().count("No space left on device") <= 2
        assert "again, from commit 51" in printed.getvalue()


class Own(State):
    def __init__(self):
        super().__init__()
        self.step, self.weights = 0, np.zeros(3)
        self.save()

    def save(self):
        self.saved = self.step, self.weights.copy()

    def restore(self):
        self.step, self.weights = self.saved[0], self.saved[1].copy()

    def sync(self):
        self.step, self.weights = hvd.broadcast_object((self.step, self.weights))


class Exported(Own):
    def get_checkpoint(self):
        return self.saved

    def set_checkpoint(self, saved):
        self.saved = saved


class SavesMore(Exported):
    def save(self):
        super().save()


class Extended(ObjectState):
    def save(self):
        super().save()


@pytest.mark.ranks(2)
def test_a_state_that_saves_by_itself_must_say_what(tmp_path):
    for kind in (Own, SavesMore, Extended):
        with new_job(tmp_path), pytest.raises(TypeError, match=f"{kind.__name__} has its own save.*get_checkpoint"):
            count(kind(), 1)
    for began, end in [(0, 2), (2, 3)]:
        with new_job(tmp_path):
            assert count(state := Exported(), end) == began
    assert state.weights.tolist() == [6] * 3


@pytest.mark.parametrize("text", ["inf", "nan", "-1", "soon"])
def test_an_interval_that_is_no_number_of_seconds_is_refused(text):
    with pytest.raises(ValueError, match="HALAY_CHECKPOINT_SECONDS.*0 for every commit"):
        read_checkpointing({"HALAY_CHECKPOINT_SECONDS": text})
