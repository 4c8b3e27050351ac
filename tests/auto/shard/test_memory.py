"""On four ranks a model trains in less than half of the memory that the plain script needs."""

import pytest
import torch

from tests.auto.shard.jobs import command, run

SLOW = pytest.mark.slow
# Freed blocks that malloc keeps would swell the plain script, and flatter --shard.
THRIFTY = ["env", "MALLOC_MMAP_THRESHOLD_=1048576"]


def figures(folder):
    return [tuple(map(float, path.read_text().split())) for path in folder.glob("*.peak")]


@pytest.mark.parametrize(("optimizer", "width"), [("sgd", 1024), ("sgd", 2048), ("adam", 2048)])
@SLOW
def test_it_trains_under_a_limit_at_which_the_plain_script_fails(tmp_path, optimizer, width):
    plain, spread = tmp_path / "plain", tmp_path / "spread"
    plain.mkdir()
    spread.mkdir()
    run(THRIFTY + command("large", plain, optimizer, width))
    [(loss, peak)] = figures(plain)
    limit = int(0.45 * peak)
    failure = run(THRIFTY + command("large", tmp_path, optimizer, width, limit), check=False)
    assert failure.returncode and "can't allocate memory" in failure.stderr

    assert "Split: Sequential" in run(command("large", spread, optimizer, width, limit), 4).stderr
    losses, peaks = zip(*figures(spread), strict=True)
    print(f"plain: {peak} MiB, ranks: {peaks}")
    assert losses == pytest.approx([loss] * 4, rel=1e-5)
    assert max(peaks) <= limit
    saved, expected = (torch.load(folder / "checkpoint.pt", mmap=True) for folder in (spread, plain))
    torch.testing.assert_close(saved["model"], expected["model"], rtol=0, atol=2e-5)
    torch.testing.assert_close(saved["optimizer"]["state"], expected["optimizer"]["state"])
