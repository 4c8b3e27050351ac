"""Finds the four files of an MNIST-format data set, however they are spelled and nested."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from halay._demo.idx import DataError

_NAME = re.compile(
    r"(?P<prefix>.*?)(?P<split>train|t10k|test)(ing)?[-_.](?P<content>images|labels)"
    r"([-_.]idx\d?)?([-_.](ubyte|byte|short|int|float|double))?(\.gz)?",
    re.IGNORECASE,
)
_SPLIT_FOLDERS = ("train", "test", "t10k")
_LEVELS = 4  # enough for a project folder that holds torchvision's data/MNIST/raw
_MOST_FOLDERS = 2000  # keeps a wrong path, such as a home folder, quick to refuse


class IdxFiles(NamedTuple):
    train_images: Path
    train_labels: Path
    test_images: Path
    test_labels: Path


_USUAL_NAMES = {
    "train_images": "train-images-idx3-ubyte",
    "train_labels": "train-labels-idx1-ubyte",
    "test_images": "t10k-images-idx3-ubyte",
    "test_labels": "t10k-labels-idx1-ubyte",
}


class _Family(NamedTuple):
    """What the files of one data set have in common."""

    folder: Path
    prefix: str


def find_files(place: Path) -> IdxFiles:
    """The data set in or below the folder `place`, or the one to which the file `place` belongs."""
    try:
        if place.is_dir():
            return _choose(place, _group(_walk(place)))
        place.stat()
    except OSError as error:
        raise DataError(f"{place}: {error.strerror}. Give --data the folder with the IDX files.") from None
    for family in _group([place]):
        return _choose(place, {family: _group([place, *_walk(family.folder)])[family]})
    raise DataError(
        f"{place} is not named like an IDX file (train-images-idx3-ubyte). "
        "Give --data the folder with the IDX files; unpack an archive first."
    )


def _walk(top: Path) -> Iterator[Path]:
    folders = [(top, 1)]
    for folder, level in folders:
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            if folder == top:
                raise
            continue
        for entry in entries:
            if entry.name.startswith("."):  # such as the `._` twins that macOS adds to an archive
                continue
            if os.path.isfile(entry):
                yield folder / entry.name
            elif os.path.isdir(entry) and level < _LEVELS and len(folders) < _MOST_FOLDERS:
                folders.append((folder / entry.name, level + 1))


def _group(paths: Iterable[Path]) -> dict[_Family, dict[str, Path]]:
    """Of two copies of a file the first wins, which is the plain one where the other is gzipped."""
    families: dict[_Family, dict[str, Path]] = {}
    for path in paths:
        if name := _NAME.fullmatch(path.name):
            # Some archives put each file, or each split, in a folder of its own.
            wrapped = _NAME.fullmatch(path.parent.name) or path.parent.name.lower() in _SPLIT_FOLDERS
            family = _Family(path.parent.parent if wrapped else path.parent, name["prefix"].lower())
            split = "train" if name["split"].lower() == "train" else "test"
            families.setdefault(family, {}).setdefault(f"{split}_{name['content'].lower()}", path)
    return families


def _choose(place: Path, families: dict[_Family, dict[str, Path]]) -> IdxFiles:
    if not families:
        raise DataError(
            f"{place} holds no IDX files. Give --data a folder with {', '.join(_USUAL_NAMES.values())}, "
            "plain or gzipped; unpack an archive first."
        )
    nearest = min(len(family.folder.parts) for family in families)
    candidates = {family: files for family, files in families.items() if len(family.folder.parts) == nearest}
    if len(candidates) > 1:
        examples = "".join(f"\n  --data {min(files.values())}" for files in candidates.values())
        raise DataError(f"{place} holds several data sets. Choose one by naming any of its files:{examples}")
    ((family, files),) = candidates.items()
    if missing := [family.prefix + name for role, name in _USUAL_NAMES.items() if role not in files]:
        raise DataError(
            f"{family.folder} lacks {' and '.join(missing)}. "
            f"Put {'it' if len(missing) == 1 else 'them'} there, plain or gzipped."
        )
    return IdxFiles(**files)
