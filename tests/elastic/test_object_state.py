"""What ObjectState commits, restores and syncs."""

import threading

import numpy as np
import pytest

import halay.numpy as hvd
from halay._elastic import packing
from halay._elastic.parts import Part, shape_misfit
from horovod.common.elastic import ObjectState
from horovod.common.exceptions import HorovodInternalError


class Weights(Part):
    def __init__(self, array):
        self.array = array

    def capture(self):
        return self.array.copy()

    def apply(self, snapshot):
        self.array[...] = snapshot

    def misfit(self, snapshot):
        return shape_misfit({"array": self.array.shape}, {"array": snapshot.shape})

    def shared(self):
        return {"array": self.array}


def test_changes_in_place_are_undone_again_and_again():
    state = ObjectState(history=[[1]], weights=np.zeros(2))
    for _ in range(3):
        state.history[0].append(2)
        state.weights += 1
        state.restore()
        assert (state.history, state.weights.tolist()) == ([[1]], [0, 0])


def test_a_save_that_fails_leaves_the_last_commit_whole():
    state = ObjectState(step=0, extra=None)
    state.step, state.extra = 1, threading.Lock()
    with pytest.raises(TypeError, match='"extra" cannot be copied'):
        state.save()
    state.restore()
    assert (state.step, state.extra) == (0, None)


def test_a_value_cannot_hide_a_method():
    with pytest.raises(ValueError, match='"commit" is a method'):
        ObjectState(commit=3)


@pytest.mark.parametrize(
    "array",
    [
        np.array(1.5),
        np.zeros((0, 3), np.int8),
        np.arange(12).reshape(3, 4).T[::2],
        np.arange(3, dtype=">i4"),
        np.array(["a", "bc"]),
        np.array([{}, None]),
        np.ones(2, [("x", "f4"), ("y", "i1")]),
        np.array(["2020-01-01"], "datetime64[D]"),
    ],
)
def test_arrays_survive_packing(array):
    first, second = packing.unpack(packing.pack([array, array]))
    assert first is second
    np.testing.assert_array_equal(first, array, strict=True)


@pytest.mark.ranks(3)
@pytest.mark.transports("memory", "gloo")
def test_sync_sends_the_live_values_of_rank_0_and_commits_them():
    rank, live = hvd.rank(), np.zeros(3)
    state = ObjectState(step=0, history=[], empty=np.zeros(0), rule=None)
    state._add({"holder": {"weights": live}}, {"weights": Weights(live)})
    state.step, state.history, state.rule = 10 + rank, [np.full(rank + 1, 7)], lambda: rank
    live += rank + 1
    state.sync()
    for _ in range(2):
        assert (state.step, state.history[0].tolist(), state.rule(), live.tolist()) == (10, [7], 0, [1, 1, 1])
        assert state.holder["weights"] is live
        state.history[0] += 1
        live += 1
        state.restore()


@pytest.mark.ranks(2)
def test_a_sync_that_fails_at_its_end_leaves_the_own_commit():
    from halay._runtime import current

    def lose_peer(*arguments):
        raise HorovodInternalError("lost")

    state = ObjectState(step=hvd.rank())
    state.step += 10
    with pytest.MonkeyPatch.context() as patch, pytest.raises(HorovodInternalError):
        patch.setattr(current.session, "agree", lose_peer)
        state.sync()
    state.restore()
    assert state.step == hvd.rank()


@pytest.mark.ranks(2)
def test_states_that_differ_are_an_error_on_every_rank():
    with pytest.raises(HorovodInternalError, match="rank 1.*'key1' only here, and 'key0' only there"):
        ObjectState(**{f"key{hvd.rank()}": 0}).sync()
    state = ObjectState()
    state._add(parts={"weights": Weights(np.zeros(2 + hvd.rank()))})
    with pytest.raises(HorovodInternalError, match=r"\(3,\) here, and \(2,\) there"):
        state.sync()
    state = ObjectState(value=None)
    state.value = threading.Lock()
    with pytest.raises((TypeError, HorovodInternalError), match='"value" cannot be copied'):
        state.sync()
    assert hvd.allreduce(np.ones(1), op=hvd.Sum) == 2


@pytest.mark.ranks(2)
def test_horovods_signature():
    state = ObjectState(hvd.broadcast_object, hvd.rank, weights=np.full(2, hvd.rank() + 1))
    state.sync()
    assert state.weights.tolist() == [1, 1]


@pytest.mark.parametrize("callbacks", [print, [print, None]])
def test_a_reset_callback_that_cannot_be_called_is_refused_at_once(callbacks):
    with pytest.raises(TypeError, match="takes a list of functions"):
        ObjectState(epoch=0).register_reset_callbacks(callbacks)
