"""What a thread is in the middle of, which decides whether a model call in it may be split."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol

import tensorflow as tf

if TYPE_CHECKING:
    from halay._auto.tensorflow.meetings import Run


class Unsplittable(BaseException):
    """Its text completes "it is not split, because ...". A model's own `except Exception` must not catch it."""


class NotYet(BaseException):
    """The model is still making its variables."""


class Pass(Protocol):
    """One way through a model: on a rank's rows, or on those of a check. It has a say in what depends on the batch."""

    # Whether the model's own tf.functions give way to their bodies, which a cached trace would hide.
    inlines: bool
    # Whether variables keep their values.
    is_dry: bool

    def draw(self, kind: str, shape: Any, make: Any) -> Any:
        """Random numbers of this shape. `make(shape)` draws them."""

    def moments(self, mean: Any, variance: Any, weight: Any) -> tuple[Any, Any, Any]:
        """The whole batch's, given those of this pass's rows, which are over `weight` values."""


@dataclasses.dataclass(eq=False)
class Recording:
    """A tape's graph, or None if it is eager, and the split calls that it has recorded."""

    graph: Any
    shares: list[Any] = dataclasses.field(default_factory=list)


class State(threading.local):
    def __init__(self) -> None:
        self.current: Pass | None = None
        self.run: Run | None = None  # The outermost tf.function call.
        self.tapes: list[Recording] = []
        # No call is split here. `why_plain` is set if the report is to say so.
        self.is_plain = False
        self.why_plain = ""
        # While a compiled function is traced to see what it calls: the models that could be split.
        self.survey: list[str] | None = None
        self.stands_for_xla = False
        self.inlined = False  # In the body of a tf.function that a pass has inlined.
        # Whether all ranks are computing this gradient together.
        self.is_reducing = False

    @contextlib.contextmanager
    def having(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    def plain(self, why: str = "") -> contextlib.AbstractContextManager[None]:
        return self.having(is_plain=True, why_plain=self.why_plain if self.is_plain else why)


def current_graph() -> Any:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


state = State()
