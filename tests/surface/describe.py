"""What a module really offers, in the words of docs/api.md."""

import ast
import contextlib
import inspect
import textwrap

import halay.numpy as hvd
from halay._request import ReduceOp

_SPELLINGS = {id(hvd.global_process_set): "global_process_set", id(hvd.Compression.none): "Compression.none"}
# Their members are listed with them, and not again with each subclass.
_LISTED_BASES = ("State", "StateHandler")


class _Spelt(str):
    __repr__ = str.__str__


def describe(module, names, results):
    """`results` has, for a function that returns an object with members of ours, such an object."""
    entries = set()
    for name in names:
        value = getattr(module, name)
        entries.add(name + _parameters(value))
        if name in results:
            entries |= {f"{name}.{member}" for member in _members(type(results[name]))}
        elif inspect.isclass(value):
            entries |= {f"{name}.{member}" for member in _members(value)}
    return entries


def _is_ours(value):
    return getattr(value, "__module__", "").startswith(("halay", "horovod"))


def _parameters(value, skipped=0):
    if inspect.isclass(value):
        return _parameters(value.__init__, 1) if _is_ours(value.__init__) else ""
    if not inspect.isroutine(value):
        return ""
    parameters = [
        each.replace(annotation=each.empty, default=_spell(each.default))
        for each in inspect.signature(value).parameters.values()
    ]
    return str(inspect.Signature(parameters[skipped:]))


def _spell(default):
    if isinstance(default, ReduceOp):
        return _Spelt(default.name)
    return _Spelt(_SPELLINGS[id(default)]) if id(default) in _SPELLINGS else default


def _members(kind):
    """Those that Halay adds to the class's bases."""
    bases = [base for base in kind.__mro__[1:] if not _is_ours(base) or base.__name__ in _LISTED_BASES]
    inherited = {name for base in bases for name in _defined_by(base)}
    for name in {name for base in kind.__mro__ if _is_ours(base) for name in _defined_by(base)} - inherited:
        if not name.startswith("_"):
            takes_self = inspect.isfunction(inspect.getattr_static(kind, name, None))
            yield name + _parameters(getattr(kind, name, None), skipped=takes_self)


def _defined_by(kind):
    """With the attributes that our methods assign, or another library's constructor."""
    yield from vars(kind)
    for method in filter(inspect.isfunction, vars(kind).values() if _is_ours(kind) else [kind.__init__]):
        with contextlib.suppress(OSError):  # A dataclass's have no source.
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))):
                match node:
                    case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                        yield node.attr
