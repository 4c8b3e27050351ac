"""Runs the operations, which block. There is no pool, so that no number of slow ones can hold up a quick one."""

import asyncio
import concurrent.futures
import contextlib
import functools
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from halay._cluster.errors import BadRequestError, ClusterError, NotFoundError, WrongStateError
from halay._cluster.operations import explained_os_errors
from halay._errors import notice

_P = ParamSpec("_P")
_T = TypeVar("_T")
_TAKE_BACK_SECONDS = 5


class StoppingError(ClusterError):
    def __init__(self) -> None:
        super().__init__("The console was stopped before this was done. Start `halay console`, and try again.")


class Work:
    """Its methods are called on the event loop."""

    def __init__(self) -> None:
        self._waits: set[asyncio.Future[Any]] = set()
        self._changes: set[subprocess.Popen[bytes]] = set()
        self._is_ending = False

    async def call(self, function: Callable[_P, _T], *arguments: _P.args, **options: _P.kwargs) -> _T:
        """In a thread, which the console may abandon when it ends."""
        if self._is_ending:
            raise StoppingError
        outcome: concurrent.futures.Future[_T] = concurrent.futures.Future()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                with explained_os_errors():
                    outcome.set_result(function(*arguments, **options))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        self._waits.add(wait := asyncio.wrap_future(outcome))
        try:
            await asyncio.wait([wait])
        finally:
            self._waits.discard(wait)
        if wait.cancelled():
            raise StoppingError
        return wait.result()

    async def change(self, function: Callable[_P, _T], *arguments: _P.args, **options: _P.kwargs) -> _T:
        """In a process, which goes on if the caller hangs up or the console is killed."""
        if self._is_ending:
            raise StoppingError
        command = [sys.executable, "-P", "-m", "halay._console.change"]
        try:
            # In a session of its own, Ctrl-C reaches it only through `end`.
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        except OSError as error:
            raise ClusterError(f"Cannot run {sys.executable}: {error.strerror}. Start the console anew.") from None
        self._changes.add(process)
        try:
            call = pickle.dumps(functools.partial(function, *arguments, **options))
            answer, _ = await self.call(process.communicate, call)
        finally:
            self._changes.discard(process)
        if not answer and self._is_ending:
            raise StoppingError
        if not answer:
            raise ClusterError(
                f"The process that made this change has ended with code {process.returncode}. "
                "See the console's terminal, and try again."
            )
        result: _T
        result, refusal = pickle.loads(answer)
        if refusal is not None:
            if not isinstance(refusal, BadRequestError | NotFoundError | WrongStateError):
                notice(str(refusal))  # After minutes of waiting, the page that has asked may be closed.
            raise refusal
        return result

    async def end(self) -> None:
        self._is_ending = True
        for process in self._changes:
            process.terminate()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TAKE_BACK_SECONDS):
                while self._changes:
                    await asyncio.sleep(0.02)
        for process in self._changes:
            notice(f"process {process.pid} is still taking back a change. It ends by itself.")
        for wait in self._waits:
            wait.cancel()
