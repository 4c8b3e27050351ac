import gzip
import os

import numpy as np
import pytest

from halay._demo.data import load
from halay._demo.idx import DataError
from tests.demo.idx_files import NAMES, encode, header, make_arrays, write_set

DOTTED = [name.replace("-idx", ".idx") for name in NAMES]
GZIPPED = [f"{name}.gz" for name in NAMES]


def contents(data):
    return [data.train.images, data.train.labels, data.test.images, data.test.labels]


def refusal(place):
    with pytest.raises(DataError) as raised:
        load(place)
    return str(raised.value)


@pytest.mark.parametrize(
    ("names", "pack"),
    [
        pytest.param(NAMES, bytes, id="plain"),
        pytest.param(GZIPPED, gzip.compress, id="gzipped"),
        pytest.param(GZIPPED, bytes, id="unpacked by a browser"),
        pytest.param(NAMES, gzip.compress, id="gzipped with no suffix"),
        pytest.param(DOTTED, bytes, id="dotted"),
        pytest.param([name.upper() for name in NAMES], bytes, id="capitals"),
        pytest.param([f"data/MNIST/raw/{name}" for name in NAMES], bytes, id="torchvision"),
        pytest.param([f"{a}/{b}" for a, b in zip(NAMES, DOTTED, strict=True)], bytes, id="a folder each"),
        pytest.param([f"{name.split('-')[0]}/{name}" for name in NAMES], bytes, id="a folder a split"),
        pytest.param([f"emnist-letters-{n.replace('t10k', 'test')}" for n in NAMES], bytes, id="prefixed"),
    ],
)
def test_reads_the_files_as_people_have_them(tmp_path, names, pack):
    write_set(tmp_path, names=names, pack=pack)
    np.testing.assert_equal(contents(load(tmp_path)), make_arrays())


def test_ignores_other_files_and_second_copies(tmp_path):
    write_set(tmp_path)
    for name in ("README", f"._{NAMES[0]}", GZIPPED[0]):
        (tmp_path / name).write_text("something else")
    np.testing.assert_equal(contents(load(tmp_path)), make_arrays())


def test_numbers_the_classes_from_zero(tmp_path):
    write_set(tmp_path, make_arrays(labels=(1, 7, 200)))
    data = load(tmp_path)
    assert (data.classes, data.test.labels[:4].tolist()) == (3, [0, 1, 2, 0])


def test_reads_wide_values_in_their_byte_order(tmp_path):
    images, labels = np.linspace(0, 1, 1200, dtype=np.float32).reshape(300, 2, 2), np.arange(300, dtype="i4")
    write_set(tmp_path, [images, labels, images, labels])
    np.testing.assert_equal(contents(load(tmp_path)), [images, labels, images, labels])


def test_one_of_several_data_sets_is_chosen_by_a_file(tmp_path):
    write_set(tmp_path, make_arrays(train=9), [f"digits-{name}" for name in NAMES])
    letters = write_set(tmp_path, make_arrays(train=15), [f"letters-{name}" for name in NAMES])
    message = refusal(tmp_path)
    assert "several data sets" in message and "digits-" in message and "letters-" in message
    assert len(load(letters[3]).train) == 15


def flip_a_bit(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda good: b"", "is empty"),
        (lambda good: good[:9], "ends inside its header"),
        (lambda good: good[:-1], "is truncated"),
        (lambda good: good + b"\0", "holds more"),
        (lambda good: good[:4][::-1] + good[4:], "is not an IDX file"),
        (lambda good: gzip.compress(good)[:-20], "is truncated"),
        (lambda good: gzip.compress(good[:-1]), "is truncated"),
        (lambda good: flip_a_bit(gzip.compress(good), -6), "is damaged"),
        (lambda good: gzip.compress(good)[:10] + b"\xff" * 50, "is damaged"),
        (lambda good: gzip.compress(gzip.compress(good)), "gzipped twice"),
        (lambda good: header(2**32 - 1, 2**32 - 1, 28) + good[16:], "header promises 4294967295 x"),
        (lambda good: gzip.compress(header(2**31, 28, 28) + good[16:]), "header promises 2147483648 x"),
        (lambda good: header(0, 28, 28), "holds no values"),
        (lambda good: b"\n<!DOCTYPE html><title>403</title>", "is a web page"),
        (lambda good: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda good: encode(np.zeros((30, 30), np.uint8)), "has the shape (30, 30)"),
        (lambda good: encode(np.zeros((30, 4, 4), np.uint8)), "4 x 4 images"),
        (lambda good: encode(np.full((30, 6, 5), np.nan, np.float32)), "NaN"),
    ],
)
def test_names_a_damaged_file_and_the_cause(tmp_path, damage, cause):
    images = write_set(tmp_path)[0]
    images.write_bytes(damage(images.read_bytes()))
    message = refusal(tmp_path)
    assert str(images) in message and cause in message


def test_refuses_a_file_larger_than_memory_without_reading_it(tmp_path):
    images = write_set(tmp_path)[0]
    images.write_bytes(header(2**23, 1000, 1000))
    os.truncate(images, 16 + 2**23 * 10**6)  # sparse
    assert "more than this machine's memory" in refusal(tmp_path)


@pytest.mark.parametrize(("one", "other", "cause"), [(0, 1, "Swap their names"), (1, 3, "holds 12 labels")])
def test_names_swapped_files(tmp_path, one, other, cause):
    arrays = make_arrays()
    arrays[one], arrays[other] = arrays[other], arrays[one]
    paths = write_set(tmp_path, arrays)
    message = refusal(tmp_path)
    assert str(paths[1]) in message and cause in message


@pytest.mark.parametrize(
    ("index", "labels", "cause"),
    [
        (1, np.zeros(30, np.uint8), "two classes or more"),
        (1, np.zeros((30, 6, 5), np.uint8), "file of labels"),
        (3, np.full(12, 9, np.uint8), "has the label 9"),
    ],
)
def test_names_unusable_labels(tmp_path, index, labels, cause):
    path = write_set(tmp_path)[index]
    path.write_bytes(encode(labels))
    message = refusal(tmp_path)
    assert str(path) in message and cause in message


def test_names_what_is_missing(tmp_path):
    assert "No such file or directory" in refusal(tmp_path / "typo")
    assert "holds no IDX files" in refusal(tmp_path)
    (tmp_path / "mnist.zip").touch()
    assert "unpack an archive" in refusal(tmp_path / "mnist.zip")
    write_set(tmp_path)[3].unlink()
    assert f"{tmp_path} lacks t10k-labels-idx1-ubyte" in refusal(tmp_path)
