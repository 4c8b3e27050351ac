"""Imports a framework: quickly, and with an error that says what to install if it is missing or too old."""

import contextlib
import gc
import importlib
import re
from collections.abc import Iterator
from typing import Any

# Each one's name, and its oldest version that works. The extras in pyproject.toml ask for the same.
FRAMEWORKS = {
    "torch": ("PyTorch", "2.1"),
    "tensorflow": ("TensorFlow", "2.22"),  # Earlier ones crash when an asynchronous op of the C API finishes.
    "keras": ("Keras", "3.12"),
    "jax": ("JAX", "0.10"),
}


class TooOldError(ImportError):
    pass


def require(module: str, user: str, oldest: str | None = None) -> Any:
    """`user` is the part of Halay that needs the framework, from version `oldest` on if it asks more than the rest."""
    name, oldest = FRAMEWORKS[module][0], oldest or FRAMEWORKS[module][1]
    try:
        framework: Any = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        framework = None
    # An uninstall may leave the framework's folder, and a project may have one of that name. Python imports either.
    if framework is None or (not hasattr(framework, "__version__") and framework.__file__ is None):
        raise ModuleNotFoundError(f"{user} needs {name}. Run `pip install {module}`.", name=module)
    if _release(framework.__version__) < _release(oldest):
        raise TooOldError(
            f"{user} needs {name} {oldest} or later, and this is {framework.__version__}. "
            f"Run `pip install --upgrade {_distribution(module)}`.",
            name=module,
        )
    return framework


def _distribution(module: str) -> str:
    """To upgrade tensorflow-cpu by the name tensorflow would install a second copy over it."""
    from importlib.metadata import packages_distributions

    return packages_distributions().get(module, [module])[0]


def _release(version: str) -> list[int]:
    """A nightly or a vendor's build counts as the release that it leads to."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """An import leaves next to no garbage, and one pass over a framework's objects takes as long as all of Halay's."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
