"""Gives the ranks of an unseeded script the same random numbers, which still differ from run to run."""

import functools
import hashlib
import itertools
import math
import os
import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from halay._api.objects import broadcast_object
from halay._auto.effects import single
from halay._auto.effects.originals import replace
from halay._auto.imports import when_imported
from halay._auto.lockstep import lockstep

# The seconds since 1970 are more.
_LEAST_CLOCK = 1e9

_secret = b""


def install() -> None:
    global _secret
    _secret = broadcast_object(os.urandom(16))
    random.seed(common_seed("random"))
    np.random.seed(common_seed("numpy", bits=32))
    _seed_new_generators()
    replace(random, "seed", _with_leaders_seed)
    replace(np.random, "seed", _with_leaders_seed)
    replace(np.random, "default_rng", functools.partial(_with_leaders_seed, least=_LEAST_CLOCK))
    when_imported("torch", _seed_torch)


def common_seed(purpose: str, bits: int = 63) -> int:
    """A number that is the same on every rank."""
    return int.from_bytes(hashlib.shake_128(_secret + purpose.encode()).digest(bits // 8 + 1)) % (1 << bits)


def _with_leaders_seed(original: Callable[..., Any], /, *args: Any, least: float = -math.inf, **kwargs: Any) -> Any:
    """A script may seed with the time or its process id. Generators are made too often to meet for a small seed."""
    seed = args[0] if args else kwargs.get("seed")
    if isinstance(seed, int | float) and seed >= least and single.can_share():
        seed = single.share("seeding", lambda: seed, otherwise=lambda: seed, reads=True)
        args, kwargs = ((seed, *args[1:]), kwargs) if args else (args, kwargs | {"seed": seed})
    return original(*args, **kwargs)


def _seed_new_generators() -> None:
    """`default_rng()`, `random.Random()` and `seed()` ask the system, and get the ranks' next common number instead.

    A count is kept for each caller, so that a library that only rank 0 runs doesn't shift the script's numbers.
    """
    counts: dict[str, itertools.count[int]] = {}

    def entropy(bits: int) -> int | None:
        if not lockstep.can_meet:
            return None
        caller = _caller()
        return common_seed(f"{caller} {next(counts.setdefault(caller, itertools.count()))}", bits)

    bit_generator: Any = np.random.bit_generator
    system_bits = bit_generator.randbits
    bit_generator.randbits = lambda bits: entropy(bits) or system_bits(bits)
    seed = random.Random.seed

    @functools.wraps(seed)
    def seed_alike(self: random.Random, a: Any = None, version: int = 2) -> None:
        # Temporary files must get different names.
        seed(self, entropy(128) if a is None and _caller() != "tempfile" else a, version)

    random.Random.seed = seed_alike  # type: ignore[method-assign]
    random.seed = random.seed.__self__.seed  # type: ignore[attr-defined]


def _caller() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "random", replace.__module__):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def _seed_torch(torch: ModuleType) -> None:
    torch.manual_seed(common_seed("torch"))
    replace(torch.random, "manual_seed", _with_leaders_seed)
    vars(torch)["manual_seed"] = torch.random.manual_seed
    seed, calls = torch.seed, itertools.count()

    @functools.wraps(seed)
    def seed_alike() -> int:
        if not lockstep.can_meet:
            return int(seed())
        torch.manual_seed(number := common_seed(f"torch {next(calls)}"))
        return number

    vars(torch)["seed"] = vars(torch.random)["seed"] = seed_alike
