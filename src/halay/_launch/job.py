"""What a launch is asked to do."""

from dataclasses import dataclass, field

from halay._config import Placement


class LaunchError(ValueError):
    """The job cannot start as it was asked for. The text names the cause and the fix."""


class NotSupportedError(LaunchError, NotImplementedError):
    """The job asks for a feature of Horovod that Halay does not have yet."""


@dataclass(frozen=True)
class Job:
    command: list[str]
    placements: list[Placement]
    environment: dict[str, str] = field(repr=False)
    grace_seconds: float
    output_folder: str | None = None
    timestamps: bool = False
    verbose: bool = False
    # A pickled call that every rank reads. Each rank then has a stream for its result.
    call: bytes | None = field(default=None, repr=False)
