"""Message sizes, as people write them."""

import re

_UNITS = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10, "B": 1}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+)\s*(?:([KMG])i?)?B?\s*", text, re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a size. Write it like 4, 64KiB or 16MiB")
    size = int(match[1]) * _UNITS[f"{match[2].upper()}iB" if match[2] else "B"]
    if size == 0 or size % 4:
        raise ValueError(f"{text!r} is not a whole number of float32 values. Use a multiple of 4 bytes")
    return size


def format_size(size: int) -> str:
    return next(f"{size // scale} {unit}" for unit, scale in _UNITS.items() if size % scale == 0)
