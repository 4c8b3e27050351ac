"""Telling a cut link from a quiet one.

Both ends send a beat twice a second. Each measures the other's silence in its own beats and not by the clock, so time
in which it was itself frozen or starved doesn't count against the other.
"""

from halay._config import read_settings

BEAT_SECONDS = 0.5
# With the second that ranks get after SIGTERM, they have ended within 5 s of a cut.
SILENCE_SECONDS = 3.0
SILENCE_VARIABLE = "HOROVOD_GLOO_TIMEOUT_SECONDS"


def allowed_silence(setting: str | None) -> float:
    """From that variable's value. It can only lengthen the time, and its default is for the ranks alone."""
    return max(SILENCE_SECONDS, read_settings({SILENCE_VARIABLE: setting}).unreachable_seconds if setting else 0.0)


class Metronome:
    def __init__(self) -> None:
        self._next = 0.0

    def seconds_to_beat(self, now: float) -> float:
        return max(0.0, self._next - now)

    def take_beat(self, now: float) -> bool:
        """Whether a beat is due. Missed ones are not made up for."""
        if now < self._next:
            return False
        self._next = (self._next if now - self._next < BEAT_SECONDS / 2 else now) + BEAT_SECONDS
        return True
