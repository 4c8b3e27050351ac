"""Standard input, which only rank 0 has."""

import builtins
import sys
from collections.abc import Callable
from typing import Any

from halay._auto.effects import single
from halay._auto.effects.originals import replace
from halay._auto.effects.streams import SharedStream
from halay._auto.imports import when_imported
from halay._auto.lockstep import lockstep


def install() -> None:
    replace(builtins, "input", _ask)
    when_imported("getpass", lambda module: replace(module, "getpass", _ask))
    if (real := sys.stdin) is not None:
        sys.stdin = shared = SharedStream("reading standard input", real)
        lockstep.when_alone(lambda: setattr(sys, "stdin", real) if sys.stdin is shared else None)


def _ask(original: Callable[..., str], /, *args: Any, **kwargs: Any) -> Any:
    def ask() -> str:
        return original(*args, **kwargs)

    return single.share("asking the user", ask, otherwise=ask, reads=True)
