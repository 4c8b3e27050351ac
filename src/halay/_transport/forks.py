"""Keeps connections out of forked children: a data loader's copy would keep one open after its rank has died."""

import os
import socket
import weakref

_connections: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def close_in_children(connection: socket.socket) -> socket.socket:
    _connections.add(connection)
    return connection


def _close_all() -> None:
    for connection in _connections:
        connection.close()


os.register_at_fork(after_in_child=_close_all)
