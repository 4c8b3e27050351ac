"""Why an operation on a cluster was refused or has failed. Each text names the cause and the fix."""


class ClusterError(Exception):
    """Something failed that was asked for correctly."""


class BadRequestError(ClusterError):
    def __init__(self, field: str, text: str) -> None:
        super().__init__(text)
        self.field = field  # As `Request` names it, so that a form can point at it.


class NotFoundError(ClusterError):
    pass


class WrongStateError(ClusterError):
    """As with a command for a cluster that is stopped."""
