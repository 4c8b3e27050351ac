"""Keeps a rank's calls in program order, although JAX runs a computation some time after Python asks for it.

Compiled calls follow each other by the token of an ordered effect. A call from Python first waits for that token.
"""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

import jax
from jax.extend.core import Effect

from halay._graphs.execute import our_error_in, raise_interruption
from halay.jax import _compat

# Equal names pair in order. A number, taken whenever a computation happens to run, could differ between ranks.
UNNAMED = "unnamed JAX call"


class CollectiveEffect(Effect):
    def __repr__(self) -> str:
        return "HalayCollective"


_compat.declare_ordered(CollectiveEffect)
effect = CollectiveEffect()


def synchronize() -> None:
    """Wait for the compiled collectives that this thread has started.

    If one failed, this raises its error. Until then, later ones fail with it and never reach the other ranks.
    """
    try:
        _compat.wait_for(effect)
    except jax.errors.JaxRuntimeError as error:
        _raise_as_ours(error)


@contextlib.contextmanager
def synchronized() -> Iterator[None]:
    """Wait at the end of the block for its compiled collectives, and raise a failure as Halay's own error.

    JAX reports one as `JaxRuntimeError`, at the call or where a result is read. Here it is a `MismatchError`, after
    which the job goes on, or a `HorovodInternalError`.
    """
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        synchronize()
        _raise_as_ours(error)
    synchronize()


def _raise_as_ours(error: Exception) -> NoReturn:
    # A callback's failure is always INTERNAL.
    if str(error).startswith(("CANCELLED", "INTERNAL")):
        raise_interruption()
    if ours := our_error_in(str(error)):
        raise ours from None
    raise error


def name_or_default(name: str | None) -> str:
    return UNNAMED if name is None else name
