"""A request on its way through the rounds."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from halay._engine.launch_order import Turn
from halay._errors import HorovodInternalError
from halay._plan.members import describe_call
from halay._plan.posts import Announcement
from halay._request import Payloads, Request

if TYPE_CHECKING:
    from halay._timing.recorder import Recorder


class Operation:
    __slots__ = (
        "announcement", "began", "culprit", "error", "handover", "is_deferred", "is_done", "is_watched", "on_done",
        "payloads", "recorder", "request", "turn",
    )  # fmt: skip

    def __init__(
        self, announcement: Announcement, request: Request, on_done: "Callable[[Operation], None] | None" = None
    ) -> None:
        self.announcement = announcement
        self.request: Request | None = request
        self.on_done = on_done
        self.began = time.monotonic()
        self.is_done = False
        # Whether a long wait for it is a stall.
        self.is_watched = True
        # Whether the progress thread leaves it, for a while, to a caller that is going to wait for it.
        self.is_deferred = False
        # These two belong to a request with tensors on a device.
        self.handover = request.handover
        self.turn: Turn | None = None
        self.error: HorovodInternalError | None = None
        # The member whose fault caused the error.
        self.culprit: int | None = None
        # Stays None if the request fails or is withdrawn.
        self.payloads: Payloads | None = None
        # Only for an asynchronous request, whose caller is not there when it ends.
        self.recorder: Recorder | None = None

    def __str__(self) -> str:
        return describe_call(self.announcement.signature, self.announcement.label)

    def finish(self, payloads: Payloads | None = None, error: HorovodInternalError | None = None) -> None:
        if self.recorder is not None:
            self.recorder.end(self.request, error)
        self.payloads, self.error, self.request = payloads, error, None
        self.is_done = True
