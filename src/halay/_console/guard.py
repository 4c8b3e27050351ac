"""What every request must pass before the application sees it, and what every answer tells the browser."""

import re
import secrets
from collections.abc import Collection

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from halay._console.replies import failure

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d{1,5})?", re.ASCII)
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def host_name(header: str) -> str | None:
    """Without the port, which differs from the console's own behind a forwarding."""
    match = _HOST.fullmatch(header.lower())
    return (match[1] or match[2]) if match else None


class Guard:
    def __init__(self, app: ASGIApp, token: str, hosts: Collection[str], open_paths: Collection[str]) -> None:
        """`open_paths` need no token. They are the page's own files, which hold nothing of the user's."""
        self._app = app
        self._token = token.encode()
        self._hosts = {*_LOOPBACK, *(host.lower() for host in hosts)}
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._refusal(scope) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        # A foreign site can point its own name at this machine, but cannot be named by this machine's address.
        if host_name(host) not in {*self._hosts, scope["server"][0]}:
            fix = "If that name is yours, start the console with --allow-host NAME."
            return failure(403, f"This console does not answer to the name {host[:80]!r}. {fix}")
        if scope["path"] in self._open_paths:
            return None
        # A proxy in front may speak HTTPS.
        is_own = headers.get("origin", f"http://{host}").lower() in (f"http://{host}", f"https://{host}")
        if not is_own or headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
            return failure(403, "Only the console's own page may call it. A proxy must pass the Host header on.")
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(token.strip().encode(), self._token):
            message = "Send the token that `halay console` has printed, as `Authorization: Bearer TOKEN`."
            return failure(401, message, headers={"WWW-Authenticate": "Bearer"})
        return None
