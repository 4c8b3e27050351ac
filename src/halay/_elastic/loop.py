"""`elastic.run`: calls the training function again whenever the job's ranks have changed."""

import contextlib
import functools
import itertools
import signal
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from halay._config import read_checkpointing
from halay._elastic import calls, preemption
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
            loop = _Loop(state, calls.enter(func, state._number, args, kwargs), stack)
            return loop.run(functools.partial(func, state, *args, **kwargs))

    return wrapper


class _Loop:
    def __init__(self, state: State, call: calls.Invocation, stack: contextlib.ExitStack) -> None:
        self._state = state
        self._call = call
        self._has_committed = False  # Since the last sync.
        self._membership = membership.of_this_process()
        self._checkpoints = None
        if settings := read_checkpointing():
            self._checkpoints = stack.enter_context(contextlib.closing(Checkpoints(settings, state)))
        stack.callback(setattr, state, "_on_commit", state._on_commit)
        state._on_commit = self._note_commit
        if self._membership or self._checkpoints:
            stack.enter_context(preemption.heeding())

    def run(self, train: Callable[[], _Result]) -> _Result:
        try:
            result = self._repeat(train)
        except BaseException as error:
            if self._membership and (isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code)):
                self._membership.report_return(_summarize(error), calls.standing)
            self._write_checkpoint_on_rank_0()
            raise
        if self._membership:
            calls.standing.progress += 1
            self._membership.report_return("", calls.standing)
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
                if self._membership is None and self._checkpoints and preemption.is_noticed():
                    raise SystemExit(128 + signal.SIGTERM) from error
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
        # Compiled graphs hand a lost peer on as an error of their framework's. And a SIGTERM that is sent to every
        # process ends the data loaders.
        return isinstance(error, HorovodInternalError) or current.session.has_failed_a_call or preemption.is_noticed()

    def _sync(self, needs_reset: bool) -> None:
        state, session = self._state, current.require_session()
        commit = calls.follow_rank_0(session, self._call, state._commit_number)
        if commit < 0 and self._checkpoints and (resumed := self._checkpoints.resume()) is not None:
            commit, needs_reset = resumed, True  # The job that wrote it may have had another size.
        if needs_reset:
            state.on_reset()
        state.sync()
        state.save()
        state._commit_number, self._has_committed = max(commit, 0), False
        if self._membership:
            self._membership.report_synced()

    def _regroup(self, trouble: str) -> None:
        if self._membership is None:
            self._stop_if_preempted()
            return
        comeback = Return(
            self._state._commit_number, calls.standing, preemption.is_noticed, self._write_checkpoint, trouble
        )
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

    def _note_commit(self) -> None:
        # Many scripts commit before each step, and so begin every retry by committing what they had.
        calls.standing.progress += self._has_committed
        self._has_committed = True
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
