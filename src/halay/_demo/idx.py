"""Reads one IDX file, the format of MNIST, plain or gzipped."""

import gzip
import io
import math
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_GZIP_MAGIC = b"\x1f\x8b"
_BEST_GZIP_RATIO = 1032  # the limit of the deflate format
_ELEMENT_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_FETCH_AGAIN = "Download or copy it again."
_LOOKALIKES = {
    b"<": "is a web page, not an IDX file. The download failed: fetch it again.",
    b"version https://git-lfs": "is a Git LFS pointer, not an IDX file. Run `git lfs pull`.",
    b"PK\x03\x04": "is a zip archive, not an IDX file. Unzip it.",
    _GZIP_MAGIC: "is gzipped twice. Run gunzip on it once.",
}


class DataError(Exception):
    """The data can't be used. The message names the file and the fix."""


def read_idx(path: Path) -> NDArray[Any]:
    try:
        with path.open("rb") as file:
            stored_bytes = os.fstat(file.fileno()).st_size
            if not file.peek(2).startswith(_GZIP_MAGIC):
                return _read_array(path, file, room=stored_bytes)
            with gzip.GzipFile(fileobj=file) as unpacked:
                return _read_array(path, unpacked, room=stored_bytes * _BEST_GZIP_RATIO)
    except EOFError:
        raise DataError(f"{path} is truncated: its gzip stream ends early. {_FETCH_AGAIN}") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path} is damaged ({error}). {_FETCH_AGAIN}") from None
    except MemoryError:
        raise DataError(f"{path} does not fit into the memory that is free. Use a smaller data set.") from None
    except OSError as error:
        raise DataError(f"{path} can't be read: {error.strerror}. Check its permissions.") from None


def _read_array(path: Path, stream: io.BufferedIOBase, room: int) -> NDArray[Any]:
    dtype, shape = _read_header(path, stream)
    promised = math.prod(shape) * dtype.itemsize
    promise = f"its header promises {' x '.join(map(str, shape))} values ({promised:,} bytes)"
    # Both checks come before the read, so that a wrong header costs neither time nor memory.
    if promised > room:
        raise DataError(f"{path} is truncated or damaged: {promise}, more than it holds. {_FETCH_AGAIN}")
    if promised > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise DataError(
            f"{path} is damaged or too large: {promise}, more than this machine's memory. "
            "Download it again, or use a smaller data set."
        )
    values = bytearray()
    while len(values) <= promised and (chunk := stream.read(1 << 20)):
        values += chunk
    if len(values) < promised:
        raise DataError(f"{path} is truncated: {promise}, but it holds {len(values):,}. {_FETCH_AGAIN}")
    if len(values) > promised:
        raise DataError(f"{path} is damaged: {promise}, but it holds more. {_FETCH_AGAIN}")
    return np.frombuffer(values, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _read_header(path: Path, stream: io.BufferedIOBase) -> tuple[np.dtype[Any], tuple[int, ...]]:
    magic = stream.read(4)
    if not magic:
        raise DataError(f"{path} is empty. {_FETCH_AGAIN}")
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _ELEMENT_TYPES or not 1 <= magic[3] <= 8:
        opening = (magic + stream.read(60)).lstrip()
        for signature, explanation in _LOOKALIKES.items():
            if opening.startswith(signature):
                raise DataError(f"{path} {explanation}")
        raise DataError(
            f"{path} is not an IDX file: it starts with {magic.hex(' ')}, where MNIST's images have "
            f"00 00 08 03 and its labels 00 00 08 01. {_FETCH_AGAIN}"
        )
    lengths = stream.read(4 * magic[3])
    if len(lengths) < 4 * magic[3]:
        raise DataError(f"{path} is truncated: it ends inside its header. {_FETCH_AGAIN}")
    shape = tuple(np.frombuffer(lengths, ">u4").tolist())
    if 0 in shape:
        raise DataError(f"{path} holds no values: its header gives the shape {shape}. {_FETCH_AGAIN}")
    return np.dtype(_ELEMENT_TYPES[magic[2]]), shape
