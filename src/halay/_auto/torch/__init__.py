"""PyTorch."""

from halay._config import Mode


def install(mode: Mode) -> None:
    pass
