"""Writes small IDX data sets, in which each class is a bright band at its own height."""

import struct
from pathlib import Path

import numpy as np

NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_TYPE_CODES = {"uint8": 0x08, "int32": 0x0C, "float32": 0x0D}


def header(*shape, type_code=0x08):
    return struct.pack(f">HBB{len(shape)}I", 0, type_code, len(shape), *shape)


def encode(array):
    values = array.astype(array.dtype.newbyteorder(">")).tobytes()
    return header(*array.shape, type_code=_TYPE_CODES[array.dtype.name]) + values


def make_arrays(train=30, test=12, height=6, width=5, labels=(0, 1, 2)):
    random = np.random.default_rng(0)
    arrays = []
    for count in (train, test):
        classes = np.arange(count) % len(labels)
        images = random.integers(0, 50, (count, height, width), dtype=np.uint8)
        images[np.arange(count), classes * height // len(labels)] = 255
        arrays += [images, np.array(labels, np.uint8)[classes]]
    return arrays


def write_set(folder: Path, arrays=None, names=NAMES, pack=bytes) -> list[Path]:
    paths = [folder / name for name in names]
    for path, array in zip(paths, arrays or make_arrays(), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pack(encode(array)))
    return paths
