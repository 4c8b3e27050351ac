"""Tells a TCP connection that is cut from one whose other end is only busy, for which its kernel still answers."""

import math
import socket
import struct

# A host that has died or given up refuses calls, as a firewall may. By now the first would be known.
DOUBT_SECONDS = 1.0

# Of the kernel's tcp_info: state, retransmissions, unanswered probes, and milliseconds since data and an ACK came.
_TCP_INFO = struct.Struct("BxBB48xII")
_ESTABLISHED = 1
_MOST_PROBES, _LONGEST_PROBE_PAUSE = 127, 32767


def probe_when_idle(connection: socket.socket, limit: float) -> None:
    if limit < math.inf:
        pause = min(max(1, int(limit / 10)), _LONGEST_PROBE_PAUSE)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, pause)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, pause)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _MOST_PROBES)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def measure_silence(connection: socket.socket) -> tuple[float, bool]:
    """The seconds since the other end was heard, and whether it has been asked in vain meanwhile.

    A full window is probed ever more rarely, so the seconds alone say nothing. Nor would TCP_USER_TIMEOUT do: it also
    ends a connection whose reader is only paused.
    """
    state, retransmissions, probes, *milliseconds = _read_info(connection)
    return (min(milliseconds) / 1000, max(retransmissions, probes) > 1) if state == _ESTABLISHED else (0.0, False)


def tcp_state(connection: socket.socket) -> int:
    return _read_info(connection)[0]


def _read_info(connection: socket.socket) -> tuple[int, ...]:
    return _TCP_INFO.unpack(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))
