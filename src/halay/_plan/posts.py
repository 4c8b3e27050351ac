"""What a member tells the others in a round, and its form on the wire."""

import enum
import functools
import json
import struct
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from halay._errors import HorovodInternalError
from halay._request import Kind, Label, Signature

# What pairs one rank's call with the others'. Barriers and joins have no label, and pair by kind.
Key: TypeAlias = Label | Kind


class Stance(enum.IntEnum):
    """What the caller does until its request is matched."""

    CONTINUES = 0
    WAITS = 1
    # Waits, but withdraws the request when every rank is waiting for something that cannot come.
    YIELDS = 2
    # Waits, and its process has no other thread that could make a call.
    WAITS_ALONE = 3


class Announcement(NamedTuple):
    label: Label | None
    signature: Signature
    payload: bytes = b""
    stance: Stance = Stance.CONTINUES
    # Why this rank could not make the call. Saying so keeps the others from waiting for it.
    refusal: str | None = None

    @property
    def key(self) -> Key:
        return self.signature.kind if self.label is None else self.label


_parse_signature = functools.lru_cache(maxsize=1024)(Signature.parse)


def encode_post(announcements: Sequence[Announcement]) -> bytes:
    if not announcements:
        return b""
    return json.dumps(
        [
            (label, signature.text, payload.hex(), stance, refusal)
            for label, signature, payload, stance, refusal in announcements
        ]
    ).encode()


def decode_post(post: bytes) -> list[Announcement]:
    try:
        return [
            Announcement(label, _parse_signature(text), bytes.fromhex(payload), Stance(stance), refusal)
            for label, text, payload, stance, refusal in (json.loads(post) if post else ())
        ]
    except (ValueError, TypeError, ArithmeticError, RecursionError, struct.error) as error:
        raise HorovodInternalError(
            f"Another rank's requests cannot be read ({error}). Check that every host has the same version of Halay."
        ) from None
