"""Measures one TCP stream from one host's door to another host."""

import contextlib
import time

from halay._control.door import Door, call

_PATIENCE_SECONDS = 10.0
# Leaves out TCP's slow start, and the burst that a rate limiter lets through.
_WARM_UP_SECONDS = 0.25
_MEASURED_SECONDS = 0.75
_BLOCK_BYTES = 1 << 20


def serve_streams(door: Door) -> None:
    """Send to each caller until it hangs up. Never returns."""
    block = bytes(_BLOCK_BYTES)
    while True:
        if caller := door.take(_PATIENCE_SECONDS):
            with caller[1] as connection, contextlib.suppress(OSError):
                connection.settimeout(_PATIENCE_SECONDS)
                while True:
                    connection.send(block)


def measure_stream(ip: str, port: int, secret: str, name: str) -> float:
    """In bits a second. Raises OSError if the stream breaks or stalls."""
    buffer = bytearray(_BLOCK_BYTES)
    with call(ip, port, secret, name, {"stream": True}, _PATIENCE_SECONDS) as connection:

        def receive_for(seconds: float) -> float:
            start, received = time.monotonic(), 0
            while (elapsed := time.monotonic() - start) < seconds:
                count = connection.recv_into(buffer)
                if not count:
                    raise ConnectionError("the sender hung up")
                received += count
            return 8 * received / elapsed

        receive_for(_WARM_UP_SECONDS)
        return receive_for(_MEASURED_SECONDS)
