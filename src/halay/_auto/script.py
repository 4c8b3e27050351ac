"""Runs a script, a module or code as the interpreter itself would."""

import builtins
import importlib.machinery
import os
import runpy
import sys
import types


def prepare(words: list[str]) -> None:
    """Set `sys.argv` and `sys.path` for `python WORDS`."""
    target = words[0]
    if target in ("-c", "-m"):
        sys.argv = [target, *words[2:]]
        folder = os.getcwd() if target == "-m" else ""
    else:
        sys.argv = list(words)
        folder = os.path.dirname(os.path.realpath(target))
    if not sys.flags.safe_path:
        sys.path.insert(0, folder)


def run(words: list[str]) -> None:
    """Its module stays `__main__` afterwards, since exit handlers and threads may still pickle its classes."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    target = words[0]
    if target == "-m":
        runpy._run_module_as_main(words[1])  # type: ignore[attr-defined]  # It is what `python -m` calls.
    elif target == "-c":
        exec(compile(words[1], "<string>", "exec"), vars(module))
    elif os.path.isdir(target):
        sys.path[: not sys.flags.safe_path] = [os.path.abspath(target)]
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        path = os.path.join(os.getcwd(), target)
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        try:
            source = loader.get_data(path)
        except OSError as error:
            print(f"{sys.executable}: can't open file {path!r}: {error.strerror}", file=sys.stderr)
            sys.exit(2)
        vars(module).update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(source, path, "exec"), vars(module))


def without_own_frames(traceback: types.TracebackType | None) -> types.TracebackType | None:
    """The script's traceback begins at the script."""
    while traceback and os.path.dirname(traceback.tb_frame.f_code.co_filename) == os.path.dirname(__file__):
        traceback = traceback.tb_next
    return traceback
