"""The format of a checkpoint. Numbers are little-endian.

"HALAYCKP", the version in 4 bytes, and the CRC-32 of both in 4. Every version begins so.
The number of sections in 8 bytes, and the length of each in 8.
The sections: the outline and then the blocks of a `Packed`.
The SHA-256 of all that.
"""

import hashlib
import os
import struct
import zlib
from pathlib import Path

import numpy as np

from halay._elastic.packing import Block, Packed

VERSION = 1

_MAGIC = b"HALAYCKP"
_OPENING = struct.Struct("<8sII")
_NUMBER = struct.Struct("<Q")
_DIGEST_BYTES = 32
_CHUNK_BYTES = 16 << 20


class DamagedError(Exception):
    """The file is not what was written. The text follows "it"."""


class NewerVersionError(Exception):
    """The file may be whole, but a later release wrote it."""


def write(path: Path, packed: Packed) -> None:
    """Make a new file, which is on disk when this returns."""
    sections = [memoryview(packed.outline), *(block.data for block in packed.blocks)]
    lengths = b"".join(map(_NUMBER.pack, [len(sections), *map(len, sections)]))
    digest = hashlib.sha256()
    with path.open("xb") as file:
        for piece in (memoryview(_opening(VERSION) + lengths), *sections):
            digest.update(piece)
            file.write(piece)
        file.write(digest.digest())
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> Packed:
    outline, *blocks = _scan(path, keeps=True)
    return Packed(outline.tobytes(), blocks)


def verify(path: Path) -> None:
    """Raise as `read` would, without holding the file in memory."""
    _scan(path, keeps=False)


def _opening(version: int) -> bytes:
    """With a sum of its own, so that a damaged version is not taken for a newer one."""
    return _OPENING.pack(_MAGIC, version, zlib.crc32(_MAGIC + version.to_bytes(4, "little")))


def _scan(path: Path, keeps: bool) -> list[Block]:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        left = os.fstat(file.fileno()).st_size - _DIGEST_BYTES

        def take(size: int) -> Block:
            nonlocal left
            left -= size
            if left < 0 or file.readinto((block := np.empty(size, np.uint8)).data) < size:
                raise DamagedError("is cut short")
            digest.update(block.data)
            return block

        opening = take(_OPENING.size).tobytes()
        version = _OPENING.unpack(opening)[1]
        if opening != _opening(version):
            raise DamagedError("does not begin as a checkpoint does")
        if version > VERSION:
            raise NewerVersionError(f"has format version {version}, and this Halay reads versions up to {VERSION}")
        (count,) = _NUMBER.unpack(take(_NUMBER.size).data)
        lengths = take(count * _NUMBER.size).view("<u8")
        # Before any section is read, so that a damaged count costs neither time nor memory.
        if (total := lengths.sum(dtype=float)) > left:
            raise DamagedError("is cut short")
        if total < left or not count:
            raise DamagedError("holds more than its sections")
        sections = [take(int(length)) for length in lengths] if keeps else []
        while left > 0:
            take(min(left, _CHUNK_BYTES))
        if file.read() != digest.digest():
            raise DamagedError("does not match its checksum")
    return sections
