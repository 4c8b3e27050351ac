"""What the scripts of these tests import. It works in a plain process too."""

import os
import sys
import time

from halay._auto.lockstep import lockstep

rank = lockstep.rank
_seen = []


def see(*values):
    """Every rank must see what rank 0 prints. They compare later, since a meeting here would hide a race."""
    _seen.append(repr(values))
    print(*values)


def step():
    """Stands for a model call."""
    if lockstep.can_meet:
        for other in lockstep.meet("a step", _seen) or ():
            assert other == _seen, [pair for pair in zip(_seen, other, strict=False) if pair[0] != pair[1]]


def attempt(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
        see("no error")
    except Exception as error:
        see(type(error).__name__, getattr(error, "errno", None))


def _dawdle(frame, event, _):
    if frame.f_globals.get("__name__") != "__main__":
        return None
    if event == "line":
        time.sleep(0.002)
    return _dawdle


if os.environ.get("LATE_RANK") == str(rank) and not lockstep.is_alone:
    sys.settrace(_dawdle)
    _frame = sys._getframe()
    while _frame.f_globals.get("__name__") not in ("__main__", "__mp_main__"):
        _frame = _frame.f_back
    _frame.f_trace = _dawdle
