from halay import run

__all__ = ["run"]
