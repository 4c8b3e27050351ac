"""What runs inside the ranks of a contestant."""


class WrongResult(Exception):
    """A contestant computed something other than what was asked."""
