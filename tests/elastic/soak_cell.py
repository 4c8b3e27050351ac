"""A few bytes that the soak shares with one worker: its phase, which outlives it, and the order to die in one."""

import mmap
import os

PHASES = ("start", "compute", "small", "large", "commit", "recovery", "sync")
_PHASE, _FATAL_PHASE, _SIGNAL, _SHARE = range(4)


class Cell:
    def __init__(self, folder, worker):
        descriptor = os.open(folder / f"cell{worker}", os.O_RDWR | os.O_CREAT)
        os.ftruncate(descriptor, 4)
        self._bytes = mmap.mmap(descriptor, 4)
        os.close(descriptor)

    @property
    def phase(self):
        return PHASES[self._bytes[_PHASE]]

    def doom(self, phase, number, share):
        """The signal is to come when that share of the phase has passed."""
        self._bytes[_FATAL_PHASE], self._bytes[_SHARE] = PHASES.index(phase), int(share * 255)
        self._bytes[_SIGNAL] = number

    def enter(self, phase):
        """The signal and the share, if this is the phase."""
        self._bytes[_PHASE] = PHASES.index(phase)
        number = self._bytes[_SIGNAL]
        if not number or self._bytes[_FATAL_PHASE] != self._bytes[_PHASE]:
            return None
        self._bytes[_SIGNAL] = 0
        return number, self._bytes[_SHARE] / 255

    def close(self):
        self._bytes.close()
