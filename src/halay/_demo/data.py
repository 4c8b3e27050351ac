"""The demo's data sets: scikit-learn's digits, or a folder of IDX files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halay._demo.files import find_files
from halay._demo.idx import DataError, read_idx


@dataclass(frozen=True)
class Split:
    images: NDArray[Any]  # count x height x width, as stored
    labels: NDArray[np.int64]  # numbered from 0, with no gaps

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class DataSet:
    name: str
    train: Split
    test: Split
    classes: int


def load(place: Path | None) -> DataSet:
    return _load_digits() if place is None else _load_idx(place)


def _load_digits() -> DataSet:
    from sklearn.datasets import load_digits

    digits = load_digits()
    held_out = np.arange(len(digits.target)) % 5 == 0
    train, test = (Split(digits.images[rows], digits.target[rows]) for rows in (~held_out, held_out))
    return DataSet("scikit-learn's digits", train, test, len(digits.target_names))


def _load_idx(place: Path) -> DataSet:
    files = find_files(place)
    train_images, train_labels = _read_pair(files.train_images, files.train_labels)
    test_images, test_labels = _read_pair(files.test_images, files.test_labels)
    if train_images.shape[1:] != test_images.shape[1:] or train_images.dtype != test_images.dtype:
        raise DataError(
            f"{files.train_images} holds {_describe(train_images)}, but {files.test_images} holds "
            f"{_describe(test_images)}. Use files from one data set."
        )
    classes = np.unique(train_labels)
    if len(classes) < 2:
        raise DataError(
            f"{files.train_labels} gives every image the label {classes[0]}. "
            "Training needs two classes or more: replace the file."
        )
    if len(unknown := np.setdiff1d(test_labels, classes)):
        raise DataError(
            f"{files.test_labels} has the label {unknown[0]}, which {files.train_labels} never uses. "
            "Use files from one data set."
        )
    return DataSet(
        str(files.train_images),
        Split(train_images, np.searchsorted(classes, train_labels).astype(np.int64)),
        Split(test_images, np.searchsorted(classes, test_labels).astype(np.int64)),
        len(classes),
    )


def _read_pair(images_path: Path, labels_path: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    images, labels = read_idx(images_path), read_idx(labels_path)
    if images.ndim == 1 and labels.ndim == 3:
        raise DataError(f"{images_path} holds labels and {labels_path} holds images. Swap their names.")
    if images.ndim != 3:
        raise DataError(
            f"{images_path} has the shape {images.shape}, but images have (count, height, width). "
            "Replace it with the file of images."
        )
    if labels.ndim != 1 or labels.dtype.kind == "f":
        raise DataError(
            f"{labels_path} holds {labels.dtype} values of shape {labels.shape}, but labels are one whole "
            "number for each image. Replace it with the file of labels."
        )
    if len(images) != len(labels):
        raise DataError(
            f"{images_path} holds {len(images):,} images, but {labels_path} holds {len(labels):,} labels. "
            "Check that the training and test files aren't swapped, and come from one data set."
        )
    if images.dtype.kind == "f" and not np.isfinite(images).all():
        raise DataError(f"{images_path} has pixels that are NaN or infinite. Replace them with numbers.")
    return images, labels


def _describe(images: NDArray[Any]) -> str:
    return f"{images.shape[1]} x {images.shape[2]} images of {images.dtype}"
