import gzip
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.demo.idx_files import make_arrays, write_set

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def demo(*arguments, environment=None, timeout=120):
    return subprocess.run(
        [sys.executable, "-m", "halay", "demo", *map(str, arguments)],
        env={**os.environ, **(environment or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def correct_and_counted(finished):
    assert finished.returncode == 0, finished.stderr
    (counts,) = re.findall(r"Test accuracy: \S+ \((\S+) of (\S+)\)", finished.stdout)
    return tuple(int(count.replace(",", "")) for count in counts)


def losses(finished):
    return [float(loss) for loss in re.findall(r"Epoch .* loss (\S+)", finished.stdout)]


def test_learns_the_digits_on_several_ranks():
    finished = demo()
    correct, counted = correct_and_counted(finished)
    assert counted == 360 and correct / counted > 0.95
    assert re.search(r"Training on [234] ranks", finished.stdout)
    assert re.search(r"Throughput: [\d,]+ images/s", finished.stdout)


@pytest.mark.slow
def test_three_ranks_train_and_count_as_one_does(tmp_path):
    # No length divides by three, and the last batch leaves two ranks with nothing.
    arrays = make_arrays(train=49, test=13, height=37, width=5, labels=(1, 2, 5, 9))
    write_set(tmp_path, arrays, pack=gzip.compress)
    one, three = (demo("-np", ranks, "--data", tmp_path, "--epochs=6", "--batch-size=8") for ranks in (1, 3))
    assert correct_and_counted(one) == correct_and_counted(three) == (13, 13)
    assert len(losses(one)) == 6
    assert losses(three) == pytest.approx(losses(one), abs=1e-3)


def test_bad_data_is_reported_once_before_any_rank_starts(tmp_path):
    labels = write_set(tmp_path)[3]
    labels.write_bytes(labels.read_bytes()[:-3])
    finished = demo("-np", 3, "--data", tmp_path)
    (line,) = finished.stderr.splitlines()
    assert f"{labels} is truncated" in line
    assert (finished.returncode, finished.stdout) == (1, "")


@pytest.mark.parametrize(("module", "name"), [("torch", "PyTorch"), ("sklearn", "scikit-learn")])
def test_says_what_to_install(tmp_path, module, name):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{module!r}] = None")
    finished = demo(environment={"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])})
    (line,) = finished.stderr.splitlines()
    assert finished.returncode == 1 and name in line and 'pip install ".[demo]"' in line


@pytest.mark.parametrize("option", ["-np", "--epochs", "--batch-size"])
def test_refuses_a_count_of_zero(option):
    finished = demo(option, 0)
    assert finished.returncode == 2 and "1 or more" in finished.stderr


@pytest.mark.slow
def test_reaches_88_percent_on_fashion_mnist():
    if not FASHION_MNIST.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Debian's dataset-fashion-mnist")
    correct, counted = correct_and_counted(demo("-np", 2, "--data", FASHION_MNIST, timeout=900))
    assert counted == 10_000 and correct >= 8_800
