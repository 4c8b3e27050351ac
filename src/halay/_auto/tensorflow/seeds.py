"""Gives the ranks of an unseeded script the same random numbers.

A global seed would do that too, but then all of the script's tf.functions would draw the same numbers as each other.
"""

import itertools
from typing import Any

import tensorflow as tf

from halay._auto.lockstep import lockstep
from halay._auto.patching import wrap
from halay._auto.seeds import common_seed
from halay._auto.tensorflow import _compat
from halay._auto.tensorflow.state import state

_count = itertools.count()
# The seeds of a check. Ops with equal seeds share a kernel, and with it the place in their stream.
_ASIDE = (0x68616C61, 0x79)


def install() -> None:
    wrap(_compat.SEEDS_OF_OP, _seeds_of_op)
    wrap(_compat.SYSTEM_ENTROPY, _entropy)


def _next(bits: int) -> int:
    return common_seed(f"tensorflow {next(_count)}", bits)


def _seeds_of_op(original: Any, op_seed: Any) -> Any:
    if state.current is not None and state.current.is_dry:
        return _ASIDE
    seeds = original(op_seed)
    return (_next(30) + 1, _next(30)) if seeds[0] is None and lockstep.can_meet else seeds


def _entropy(original: Any, shape: Any, dtype: Any = tf.int64) -> Any:
    if not lockstep.can_meet:
        return original(shape, dtype)
    return tf.cast(tf.random.stateless_uniform(shape, [_next(30), _next(30)], None, None, tf.int64), dtype)
