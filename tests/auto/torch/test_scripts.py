"""Plain scripts equal their single-process results, with the work divided."""

import re

import pytest
import torch

from tests.auto.torch.jobs import SCRIPTS, drive
from tests.launch.jobs import HALAY_RUN

NAMES = sorted(path.stem for path in SCRIPTS.glob("*.py") if path.stem != "distilgpt2")
IN_FLOAT32 = ("transformer", "distilgpt2")


def assert_equal_and_divided(name, plain, split):
    size = len(split.work)
    tolerance = {"rtol": 1e-3, "atol": 2e-5} if name in IN_FLOAT32 else {"rtol": 1e-7, "atol": 1e-9}
    torch.testing.assert_close(split.results[name], plain.results[name], **tolerance)
    assert "goes on alone" not in split.errors
    # The margin is for checks and for what is computed outside the models. Rank 0 also runs each check's whole batch.
    margin = 0.35 if name == "couplings" else 0.25
    shares = [work[name] / plain.work[0][name] for work in split.work]
    assert all(0.5 / size < share < 1 / size + margin for share in shares[1:]), shares
    assert name in ("couplings", "distilgpt2") or shares[0] < 0.95, shares


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return drive(tmp_path_factory.mktemp("plain"), NAMES)


# One test for all scripts, since another worker of pytest would run the job again.
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_each_script_equals_its_own_result(size, plain, tmp_path, subtests):
    split = drive(tmp_path, NAMES, size)
    for name in NAMES:
        with subtests.test(name):
            assert_equal_and_divided(name, plain, split)
    assert "CountsInArray is not split by rows, because it changes CountsInArray's attributes. Its" in split.errors
    whole = re.search(r"Split: (.*)", split.errors)[1]
    assert "Net (" in whole and "Sequential (" in whole, "models with batch norm and dropout are split as a whole"


@pytest.mark.slow
def test_a_fine_tune_of_distilgpt2_equals_its_own_result(tmp_path):
    plain = drive(tmp_path / "plain", ["distilgpt2"])
    for size in (2, 3):
        split = drive(tmp_path / str(size), ["distilgpt2"], size)
        assert_equal_and_divided("distilgpt2", plain, split)
        assert "Split: GPT2Model (5 calls), Linear (5 calls)." in split.errors


@pytest.mark.slow
def test_a_script_on_several_hosts_equals_its_own_result(cluster, plain, tmp_path):
    launcher = [*cluster.prefix(), "env", "-C", tmp_path, *HALAY_RUN, "--auto", "-H", "node1.test:2,node2.test:1"]
    assert_equal_and_divided("cnn", plain, drive(tmp_path, ["cnn"], 3, launcher))
