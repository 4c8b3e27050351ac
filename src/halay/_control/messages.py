"""Control messages: length-limited JSON objects, signed with the job's secret."""

import hmac
import json
import os
import socket
import struct
from typing import Any

MAX_BYTES = 64 * 1024
_SIGNATURE_BYTES = 32

Message = dict[str, Any]


class BadMessageError(ValueError):
    """The bytes are not a message of this job."""


def seal(message: Message, secret: str) -> bytes:
    body = json.dumps(message, separators=(",", ":")).encode()
    return hmac.digest(secret.encode(), body, "sha256") + body


def unseal(packet: bytes, secret: str) -> Message:
    if len(packet) > MAX_BYTES:
        raise BadMessageError(f"a control message is longer than {MAX_BYTES} bytes")
    signature, body = packet[:_SIGNATURE_BYTES], packet[_SIGNATURE_BYTES:]
    if not hmac.compare_digest(signature, hmac.digest(secret.encode(), body, "sha256")):
        raise BadMessageError("a control message is not signed with this job's secret")
    try:
        message = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise BadMessageError("a control message is not JSON") from error
    if not isinstance(message, dict):
        raise BadMessageError("a control message is not a JSON object")
    return message


def is_same_user(connection: socket.socket) -> bool:
    credentials = struct.Struct("iII")
    _, uid, _ = credentials.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))
    return bool(uid == os.geteuid())
