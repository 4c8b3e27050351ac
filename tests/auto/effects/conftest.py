import collections
import gzip
import hashlib
import http.server
import io
import random
import tarfile
import threading
import time

import pytest

BIG = random.Random(0).randbytes(2_500_000)


def _archive():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name in ("set/a.txt", "set/b.txt"):
            member = tarfile.TarInfo(name)
            member.size = len(name)
            archive.addfile(member, io.BytesIO(name.encode()))
    return buffer.getvalue()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.counts[f"{self.command} {path}"] += 1
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/slow":
            time.sleep(2)
        body = self.server.files.get(path)
        if path == "/moved":
            self._send(302, b"", {"Location": "/big", "Set-Cookie": "seen=yes"})
        elif path == "/zipped":
            self._send(200, gzip.compress(b"unzipped"), {"Content-Encoding": "gzip"})
        elif path == "/chunked":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n1\r\nc\r\n0\r\n\r\n")
        elif path == "/cut":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nshort")
            self.close_connection = True
        elif body is None:
            self._send(404, b"no such file", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": "a" * 40})
        else:
            self._send(200, body, {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X-Repo-Commit": "a" * 40})

    do_HEAD = do_POST = do_GET

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    """It counts requests."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.counts = collections.Counter()
        self.files = {"/big": BIG, "/small": b"small", "/slow": b"slow", "/set.tar.gz": _archive()}
        url = f"http://127.0.0.1:{self.server_port}"
        self.variables = {"URL": url, "HF_ENDPOINT": url, "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}

    def handle_error(self, *_):
        """A client may hang up before it has read the body."""


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
