"""Brings one state's commits to disk, and back."""

from halay._config import Checkpointing
from halay._elastic.state import State


class Checkpoints:
    def __init__(self, settings: Checkpointing, state: State) -> None:
        """Makes no collective call. It is made anew each time that the script calls its elastic function."""
        raise NotImplementedError

    def resume(self) -> int | None:
        """Every rank calls it. Load the newest whole checkpoint into rank 0's state, and return its commit's number."""
        raise NotImplementedError

    def offer(self, commit: int) -> None:
        """On rank 0, after each commit. If the interval has passed, write it in the background."""
        raise NotImplementedError

    def write(self, commit: int) -> None:
        """On any one rank, with or without a session: have the last commit on disk before returning."""
        raise NotImplementedError

    def close(self) -> None:
        """Wait for a write that is under way."""
        raise NotImplementedError
