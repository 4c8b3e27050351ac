"""`elastic.run`: calls the training function again whenever the job's ranks have changed."""

import contextlib
import functools
import itertools
import json
import signal
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from halay._config import read_checkpointing
from halay._elastic import preemption
from halay._elastic.checkpoints import Checkpoints
from halay._elastic.state import State
from halay._errors import HorovodInternalError, HostsUpdatedInterrupt, MismatchError, notice
from halay._runtime import current, lifecycle, membership
from halay._runtime.membership import Return

_Result = TypeVar("_Result")

_state_numbers = itertools.count(1)


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorate a training function whose first argument is a state.

    The state is synced before each call. When a worker is lost, the state goes back to its last commit and the function
    is called again. When one joins or leaves, the same happens at the next commit, and nothing is undone.
    """

    @functools.wraps(func)
    def wrapper(state: State, *args: Any, **kwargs: Any) -> _Result:
        if not isinstance(state, State):
            raise TypeError(f"An elastic function takes a state first, such as a TorchState, and not {state!r}.")
        if not hasattr(state, "_commit_number"):
            raise TypeError(f"{type(state).__name__}.__init__ must call super().__init__().")
        current.require_member()
        state._number = state._number or next(_state_numbers)
        with contextlib.ExitStack() as stack:
            loop = _Loop(state, getattr(func, "__name__", type(func).__name__), stack)
            return loop.run(functools.partial(func, state, *args, **kwargs))

    return wrapper


class _Loop:
    def __init__(self, state: State, name: str, stack: contextlib.ExitStack) -> None:
        self._state = state
        self._name = name
        self._membership = membership.of_this_process()
        self._checkpoints = None
        if settings := read_checkpointing():
            self._checkpoints = stack.enter_context(contextlib.closing(Checkpoints(settings, state)))
            stack.callback(setattr, state, "_on_commit", state._on_commit)
            state._on_commit = self._offer_checkpoint
        if self._membership or self._checkpoints:
            stack.enter_context(preemption.heeding())

    def run(self, train: Callable[[], _Result]) -> _Result:
        try:
            result = self._repeat(train)
        except BaseException as error:
            if self._membership and isinstance(error, Exception):
                self._membership.report_return(_summarize(error), self._state._commit_number)
            self._write_checkpoint_on_rank_0()
            raise
        if self._membership:
            self._membership.report_return("", self._state._commit_number)
        self._write_checkpoint_on_rank_0()
        return result

    def _repeat(self, train: Callable[[], _Result]) -> _Result:
        state = self._state
        state.save()  # A failure in the first sync must not undo what the script has done since it made the state.
        if self._membership and self._membership.is_aside:
            self._regroup("")
        needs_reset = bool(self._membership and self._membership.has_come_late)
        while True:
            try:
                self._sync(needs_reset)
                return train()
            except HostsUpdatedInterrupt:
                trouble = ""
            except Exception as error:
                if not self._is_worth_a_retry(error):
                    raise
                trouble = _summarize(error)
            if trouble:
                # First, so that no unfinished call writes into the restored tensors, and no peer waits meanwhile.
                current.require_session().abort()
                state.restore()
            else:
                state._record()  # check_host_updates() alone has saved nothing.
            self._regroup(trouble)
            needs_reset = True

    def _is_worth_a_retry(self, error: Exception) -> bool:
        if self._membership is None or current.session is None or isinstance(error, MismatchError):
            return False
        # Compiled graphs hand a lost peer on as an error of their framework's.
        return isinstance(error, HorovodInternalError) or current.session.has_failed_a_call

    def _sync(self, needs_reset: bool) -> None:
        state, session = self._state, current.require_session()
        own_call = f"{self._name}() with the script's state number {state._number}"
        posts = session.agree("elastic.run", "", json.dumps([state._commit_number, own_call]).encode())
        commit, call = json.loads(posts[0] or b"")
        if call != own_call:  # Only here, so that a newcomer does not take the job with it.
            raise RuntimeError(
                f"elastic.run: this rank has called {own_call}, but rank 0 is in {call}. A worker can join only while "
                "the job is in its first elastic function and state. Train in one function, with one state."
            )
        if commit < 0 and self._checkpoints and (resumed := self._checkpoints.resume()) is not None:
            commit, needs_reset = resumed, True  # The job that wrote it may have had another size.
        if needs_reset:
            state.on_reset()
        state.sync()
        state.save()
        state._commit_number = max(commit, 0)
        if self._membership:
            self._membership.report_synced()

    def _regroup(self, trouble: str) -> None:
        if self._membership is None:
            self._stop_if_preempted()
            return
        comeback = Return(self._state._commit_number, trouble, preemption.is_noticed, self._write_checkpoint)
        lifecycle.rejoin(comeback)

    def _stop_if_preempted(self) -> None:
        """A job of fixed size cannot go on without one of its ranks."""
        session = current.require_session()
        if any(session.agree("elastic.run", "was interrupted", b"!" * preemption.is_noticed())):
            self._write_checkpoint_on_rank_0()
            session.agree("elastic.run", "has stopped")  # The first exit would have the launcher end rank 0.
            if session.placement.rank == 0:
                notice("stopping for SIGTERM. The same command resumes from the checkpoint.")
            raise SystemExit(128 + signal.SIGTERM)

    def _offer_checkpoint(self) -> None:
        if self._checkpoints and _is_rank_0():
            self._checkpoints.offer(self._state._commit_number)

    def _write_checkpoint(self) -> None:
        if self._checkpoints and self._state._commit_number > 0:
            self._checkpoints.write(self._state._commit_number)

    def _write_checkpoint_on_rank_0(self) -> None:
        if _is_rank_0():
            self._write_checkpoint()


def _is_rank_0() -> bool:
    return current.session is not None and current.session.placement.rank == 0 and not current.is_forked


def _summarize(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()[:1000]
