"""What runs inside the ranks of a contestant."""


class WrongResult(Exception):
    """A contestant computed something other than what was asked."""


class Unsupported(Exception):
    """A contestant can't train in the way that was asked, which is no failure."""
