"""What is under way: a model call, in which each rank has rows of its own, or a check, which must leave no trace."""

from halay._auto.lockstep import lockstep
from halay._auto.shard import _compat
from halay._auto.shard.store import Store


class Calls:
    @property
    def do_ranks_agree(self) -> bool:
        """Whether the plain tensors at hand are the same on all ranks."""
        return lockstep.can_meet and not _compat.is_in_backward()

    def note_write(self, store: Store) -> None:
        pass


calls = Calls()
