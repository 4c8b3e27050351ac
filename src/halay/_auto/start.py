"""One rank's life: join the job, prepare what the script will import, run it, and report."""

import functools
import importlib
import signal
import sys
import traceback
from types import ModuleType

from halay._auto import effects, script, seeds, surroundings
from halay._auto.imports import when_imported
from halay._auto.ledger import ledger
from halay._auto.lockstep import END, lockstep
from halay._auto.shard import refusal
from halay._config import Mode
from halay._errors import HorovodInternalError, notice
from halay._importing import TooOldError
from halay._runtime import current, lifecycle

# For each module that a script may import, the package whose `install(mode)` makes it distribute.
_FRAMEWORKS = {
    "torch": "halay._auto.torch",
    "tensorflow": "halay._auto.tensorflow",
    "keras": "halay._auto.keras",
    "tf_keras": "halay._auto.keras",
}


def main(flag: str, words: list[str]) -> None:
    mode = Mode(flag)
    lifecycle.init()
    current.borrowed_by = f"--{mode}"
    lockstep.begin()
    surroundings.hide_launcher()
    ledger.start_clock()
    if not lockstep.is_alone:
        _take_over(mode)
    script.prepare(words)
    try:
        script.run(words)
    except SystemExit as request:
        _finish(mode, request if request.code else None)
        raise
    except BaseException as error:
        sys.excepthook(type(error), error.with_traceback(own := script.without_own_frames(error.__traceback__)), own)
        if isinstance(error, KeyboardInterrupt):
            sys.exit(128 + signal.SIGINT)
        _finish(mode, error)
        sys.exit(1)
    _finish(mode, None)


def _take_over(mode: Mode) -> None:
    surroundings.keep_own_gpu()
    seeds.install()
    effects.install()
    if mode is Mode.SHARD:
        refusal.watch_for_jax()
    for framework, package in _FRAMEWORKS.items():
        when_imported(framework, functools.partial(_install, package, mode))


def _install(package: str, mode: Mode, _: ModuleType) -> None:
    if lockstep.is_alone:
        return
    try:
        with lockstep.apart():
            importlib.import_module(package).install(mode)
    except TooOldError as error:
        # A library may have imported it, and may swallow an ImportError. The script itself needs no upgrade.
        if mode is Mode.SHARD or not lockstep.can_meet:
            raise RuntimeError(str(error)) from None
        reason = str(error).rstrip(".")
        lockstep.give_up(reason[0].lower() + reason[1:])


def _finish(mode: Mode, failure: BaseException | None) -> None:
    """The others leave here, so the script's exit handlers and remaining threads run once."""
    if current.is_forked:
        return
    if not lockstep.is_alone:
        try:
            lockstep.meet(END, failure and "".join(traceback.format_exception_only(failure)).strip().rstrip("."))
        except HorovodInternalError:
            if failure is None:
                raise
            return
        if not lockstep.is_alone:
            lockstep.disband()
    if failure is None:
        notice(ledger.report(f"--{mode}", lockstep.size))
