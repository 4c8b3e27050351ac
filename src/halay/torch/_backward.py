"""Tells listeners when a call of backward() has ended."""

import weakref
from typing import Protocol

from halay.torch._compat import after_backward, current_backward, current_node, runs_eagerly


class Listener(Protocol):
    number: int

    def backward_ended(self) -> None: ...


class _Pass:
    def __init__(self) -> None:
        self.listeners: dict[Listener, None] = {}

    @runs_eagerly
    def end(self) -> None:
        node = current_node()
        if node is None:
            # Ranks may reach the listeners' parameters in different orders, but must reduce them in one.
            for listener in sorted(self.listeners, key=lambda listener: listener.number):
                listener.backward_ended()
            return

        # Re-entrant checkpointing runs a backward() inside another, and only the outer one counts.
        def hand_over(*gradients: object) -> None:
            hook.remove()
            for listener in self.listeners:
                listen(listener)

        hook = node.register_hook(hand_over)


# Autograd owns each pass through its callback, so one that fails halfway is forgotten.
_passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()


def listen(listener: Listener) -> None:
    """From a gradient hook. However often it is called in one backward(), the listener is told once."""
    running = _passes.get(current_backward())
    if running is None:
        running = _passes[current_backward()] = _Pass()
        after_backward(running.end)
    running.listeners[listener] = None
