"""HTTP. Rank 0 makes each request, and every rank reads the answer, so a download is fetched once for all hosts."""

import functools
import io
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from halay._auto.effects import single
from halay._auto.effects.originals import directly, replace
from halay._auto.imports import when_imported

_PIECE_BYTES = 1 << 20


class _Head(NamedTuple):
    status: int
    reason: str
    headers: list[tuple[str, str]]


class _Answer(NamedTuple):
    head: _Head
    pieces: Iterator[bytes]  # Of the body, as it was sent, but for the framing of chunks.
    close: Callable[[], None] = single.nothing


def install() -> None:
    when_imported("urllib.request", lambda module: replace(module.AbstractHTTPHandler, "do_open", _urllib))
    when_imported("requests.adapters", lambda module: replace(module.HTTPAdapter, "send", _requests))
    for name in ("httpx", "httpx2"):
        when_imported(name, lambda module: replace(module.HTTPTransport, "handle_request", _httpx_for(module)))


def _request(method: str, url: str, send: Callable[[], _Answer]) -> _Answer:
    own: list[_Answer] = []
    only_asks = method in ("GET", "HEAD")

    def lead() -> tuple[_Head, str]:
        own.append(send())
        return own[0].head, os.urandom(8).hex()

    def next_piece() -> bytes:
        return next(own[0].pieces, b"")

    def miss_piece() -> bytes:
        raise ConnectionError(f"only rank 0 has the answer from {url}, and it isn't reading that at this place")

    told = single.share(f"{method} {url if only_asks else ''}", lead, reads=True)
    if told is None and not only_asks:  # Such as a report by the clock. Rank 0 sends its own.
        return _Answer(_Head(200, "OK", [("Content-Type", "application/json")]), iter([b"{}"]))
    if told is None:
        with directly():
            return send()
    head, token = told
    share_piece = functools.partial(
        single.share, f"download {token}", next_piece, otherwise=miss_piece, reads=True, is_anywhere=True
    )
    return _Answer(head, iter(share_piece, b""), own[0].close if own else single.nothing)


class _Wire(io.RawIOBase):
    """An answer, as a socket would give it."""

    def __init__(self, answer: _Answer) -> None:
        status, reason, headers = answer.head
        is_chunked = any(name.lower() == "transfer-encoding" for name, _ in headers)
        dropped = ("transfer-encoding", "content-length") if is_chunked else ()
        lines = [f"HTTP/1.1 {status} {reason}", *(f"{k}: {v}" for k, v in headers if k.lower() not in dropped), "", ""]
        self._answer, self._unread = answer, memoryview("\r\n".join(lines).encode("latin-1", "replace"))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        self._unread = self._unread or memoryview(next(self._answer.pieces, b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def close(self) -> None:
        super().close()
        self._answer.close()


def _as_response(answer: _Answer, method: str) -> Any:
    socket = SimpleNamespace(makefile=lambda _: io.BufferedReader(_Wire(answer)))
    response = sys.modules["http.client"].HTTPResponse(socket, method=method)
    response.begin()
    return response


def _urllib(original: Callable[..., Any], handler: Any, kind: Any, request: Any, /, **options: Any) -> Any:
    def send() -> _Answer:
        real = original(handler, kind, request, **options)
        read = real.read1 if real.length is None else real.read  # A stream of events must not wait for a whole piece.
        head = _Head(real.status, real.reason, real.getheaders())
        return _Answer(head, iter(lambda: read(_PIECE_BYTES), b""), real.close)

    if not single.can_share():
        return original(handler, kind, request, **options)
    response = _as_response(_request(request.get_method(), request.full_url, send), request.get_method())
    response.url, response.msg = request.full_url, response.reason
    return response


def _requests(original: Callable[..., Any], adapter: Any, /, request: Any, *args: Any, **options: Any) -> Any:
    def send() -> _Answer:
        real = original(adapter, request, *args, **options)
        head = _Head(real.status_code, real.reason, list(real.raw.headers.items()))
        return _Answer(head, real.raw.stream(_PIECE_BYTES, decode_content=False), real.close)

    if not single.can_share():
        return original(adapter, request, *args, **options)
    body = _as_response(_request(request.method, request.url, send), request.method)
    raw = sys.modules["urllib3"].HTTPResponse(
        body,
        body.getheaders(),
        body.status,
        body.version,
        body.reason,
        preload_content=False,
        decode_content=False,
        original_response=body,
        request_method=request.method,
    )
    return adapter.build_response(request, raw)


def _httpx_for(httpx: ModuleType) -> Callable[..., Any]:
    class Stream(httpx.SyncByteStream):  # type: ignore[name-defined]
        def __init__(self, answer: _Answer) -> None:
            self._answer = answer

        def __iter__(self) -> Iterator[bytes]:
            return self._answer.pieces

        def close(self) -> None:
            self._answer.close()

    def handle(original: Callable[..., Any], transport: Any, /, request: Any) -> Any:
        def send() -> _Answer:
            real = original(transport, request)
            headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in real.headers.raw]
            return _Answer(_Head(real.status_code, real.reason_phrase, headers), filter(None, real.stream), real.close)

        if not single.can_share():
            return original(transport, request)
        answer = _request(request.method, str(request.url), send)
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in answer.head.headers]
        return httpx.Response(answer.head.status, headers=headers, stream=Stream(answer))

    return handle
