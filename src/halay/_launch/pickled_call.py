"""A call of a function, as it travels to the ranks: where to find modules, source text, and the call itself."""

import io
import linecache
import mmap
import pickle
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import cloudpickle


def pack_call(
    function: Callable[..., object], args: Sequence[Any], kwargs: Mapping[str, Any] | None, path: Sequence[str]
) -> bytes:
    call = io.BytesIO()
    pickler = _Pickler(call)
    pickler.dump((function, tuple(args), dict(kwargs or {})))
    sources = {name: lines for name in pickler.filenames if (lines := linecache.getlines(name))}
    return pickle.dumps((list(path), sources)) + call.getbuffer()


def load_call(pickles: mmap.mmap | io.BytesIO) -> tuple[Callable[..., object], Any, Any]:
    """In a rank. A notebook's cells are in no file, and a script may be on the caller's host only. With their text,
    tracebacks show the lines, and `inspect.getsource` works, as AutoGraph, TorchScript and Triton need."""
    path, sources = pickle.load(pickles)
    sys.path[:] = path + [folder for folder in sys.path if folder not in path]
    for name, lines in sources.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)  # With no time, it is never checked.
    if sys.excepthook is sys.__excepthook__:  # Before Python 3.13, that one reads only files.
        sys.excepthook = traceback.print_exception
    function, args, kwargs = pickle.load(pickles)
    return function, args, kwargs


class _Pickler(cloudpickle.Pickler):
    """It notes the files of the code that it pickles by value, and keeps their names, which cloudpickle drops."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.filenames: set[str] = set()

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        self.filenames.add(value.co_filename)
        return _rebuild_code, (*self.dispatch_table[CodeType](value), value.co_filename)


def _rebuild_code(build: Callable[..., CodeType], fields: Sequence[object], filename: str) -> CodeType:
    return build(*fields).replace(co_filename=filename)
