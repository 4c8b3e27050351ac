"""Serving the application until a signal comes."""

import asyncio
import socket
from collections.abc import Collection

import uvicorn

from halay._cluster.jupyter import Labs
from halay._console.app import make_app
from halay._console.work import Work


def serve(listener: socket.socket, token: str, hosts: Collection[str]) -> None:
    address, port, *_ = listener.getsockname()
    work, labs = Work(), Labs(address, port + 1)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await work.end()  # First, since uvicorn waits for every request to be answered.
            await super().shutdown(sockets)
            await asyncio.to_thread(labs.close)

    config = uvicorn.Config(
        make_app(token, hosts, work, labs),
        lifespan="off",
        ws="none",
        log_level="warning",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=2,
    )
    Server(config).run([listener])
