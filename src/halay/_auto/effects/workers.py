"""Only rank 0's threads and workers change files. So a rank that has waited for its own waits for those too."""

import contextlib
import functools
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from halay._auto.effects import callers, single
from halay._auto.effects.originals import replace
from halay._auto.imports import when_imported
from halay._auto.lockstep import lockstep

_WAITS = {
    "concurrent.futures.thread": ("ThreadPoolExecutor", ["shutdown"]),
    "concurrent.futures.process": ("ProcessPoolExecutor", ["shutdown"]),
    "multiprocessing.pool": ("Pool", ["map", "starmap", "join", "__exit__"]),
    "multiprocessing.process": ("BaseProcess", ["join"]),
}


def install() -> None:
    replace(threading.Thread, "join", _wait)
    for module, (kind, methods) in _WAITS.items():
        when_imported(module, functools.partial(_patch, kind, methods))


def _patch(kind: str, methods: list[str], module: ModuleType) -> None:
    for method in methods:
        replace(getattr(module, kind), method, _wait)


def _wait(original: Callable[..., Any], workers: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_polling = original.__name__ == "join" and any(limit is not None for limit in (*args, *kwargs.values()))
    if is_polling or not single.can_share() or callers.calling_library() not in ("", "tqdm"):
        return original(workers, *args, **kwargs)
    # A pool joins as many threads as it happened to start. But `map` runs the script's iterator, which may meet.
    with contextlib.nullcontext() if original.__name__.endswith("map") else lockstep.apart():
        result = original(workers, *args, **kwargs)
    single.share("waiting for workers", single.nothing, reads=True)
    return result
