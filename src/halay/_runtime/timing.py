"""Joins this process's engines to the timeline and to `--profile`. It is imported only once one of them is wanted."""

import base64
import os
import time

from halay._config import Settings
from halay._engine.engine import Engine
from halay._errors import notice
from halay._launch.mpi_output import RESULT_MARK
from halay._request import Kind, Request
from halay._runtime import current
from halay._runtime.register import register
from halay._runtime.timeline import Timeline, find_pipe
from halay._timing.recorder import Books, Recorder
from halay._timing.reports import Pipe, Reporter
from halay._timing.talk import Plan


class _Timekeeper:
    def __init__(self) -> None:
        self.books = Books(ends_set_up=_ends_set_up)
        self.timeline = Timeline(self.books, self.refresh)
        self._reporter: Reporter | None = None

    def profile(self, settings: Settings) -> None:
        if self._reporter is not None:
            return
        if settings.timing.is_under_mpirun:  # The only way back is the rank's output.
            errors = Pipe(os.dup(2))
            self._reporter = Reporter(
                self.books,
                settings.placement.hostname,
                lambda line: errors.offer(RESULT_MARK + base64.b64encode(line) + b"\n"),
            )
        elif (pipe := find_pipe(settings.timing)) is not None:
            self._reporter = Reporter(self.books, settings.placement.hostname, Pipe(os.dup(pipe)).offer)
        else:
            notice("this rank cannot report for --profile, as the program that started it has closed its descriptors.")
        self.refresh()

    def refresh(self) -> None:
        with self.books.lock:
            is_on = self.books.tally is not None or self.books.trace is not None
            for engine, title in list(register.engines.items()):
                engine.recorder = (engine.recorder or Recorder(self.books, title)) if is_on else None

    def note_change(self) -> None:
        self.refresh()
        if not register.engines:
            self.leave()

    def leave(self) -> None:
        if tally := self.books.tally:
            with self.books.lock:
                tally.pause(time.monotonic())
        self.timeline.leave()
        if self._reporter is not None:
            self._reporter.report()


def attend(engine: Engine, settings: Settings, secret: str, occasion: str, has_timeline: bool) -> None:
    """For a new session or group. `has_timeline` is the same on all its members."""
    if settings.timing.profiles:
        _keeper.profile(settings)
    if has_timeline:
        _keeper.timeline.open(engine, settings, secret, occasion)


def has_timeline() -> bool:
    return _keeper.timeline.has_met


def start(path: str, marks_cycles: bool) -> None:
    if line := _keeper.timeline.line:
        line.start(Plan(os.path.abspath(path), marks_cycles), _keeper.timeline.is_chief)


def stop() -> None:
    if line := _keeper.timeline.line:
        line.stop(_keeper.timeline.is_chief)


def _ends_set_up(request: Request) -> bool:
    """The ranks of a plain script swap objects from its first import on."""
    signature = request.signature
    return signature.kind is not Kind.AGREEMENT and not (current.borrowed_by and signature.note.endswith("_object"))


def _forget() -> None:
    """A forked child has none of the threads, and what it holds is its parent's."""
    global _keeper
    _keeper = _Timekeeper()


_keeper = _Timekeeper()
register.on_change = lambda: _keeper.note_change()
os.register_at_fork(after_in_child=_forget)
