"""Short forms of the soak, and proof that each of its checks can fail."""

import pytest

from tests.elastic import soak_model as model
from tests.elastic.soak import soak
from tests.elastic.soak_checks import Replay, SoakFailure, Usage


@pytest.mark.slow
def test_a_short_soak():
    assert soak(["--seed=1", "--events=24"]).replay.epochs > 1


@pytest.mark.slow
def test_a_longer_soak():
    run = soak(["--seed=2", "--events=100"])
    assert run.counts["of rank 0"] and run.deaths.keys() >= {"large", "recovery"}


@pytest.mark.slow
def test_a_soak_with_torch_and_its_sampler_on_three_hosts(cluster):
    assert soak(["--seed=3", "--events=16", "--hosts=3", "--framework=torch"], cluster).replay.epochs > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        ("hang", "a hang: "),
        ("bits", "the weights differ"),
        ("replay", "differ from those of the replay"),
        ("samples", "left out the samples"),
        ("memory", "survivor has grown in memory"),
        ("threads", "survivor has grown in threads"),
        ("files", "survivor has grown in files"),
    ],
)
def test_the_soak_finds_a_fault_in_its_workers(sabotage, complaint):
    with pytest.raises(SoakFailure, match=complaint):
        soak(["--events=1", f"--sabotage={sabotage}", f"--patience={8 if sabotage == 'hang' else 60}"])


def take_first_step(replay, *shares, committed=0):
    """Returns the record of its end."""
    place = {"generation": 1, "step": 0, "size": len(shares)}
    for rank, samples in enumerate(shares):
        replay.begin({**place, "rank": rank, "epoch": 0, "samples": samples, "committed": committed})
    weights, samples = model.first_weights(), [sample for share in shares for sample in share]
    end = {**place, "digest": model.digest(model.updated(weights, model.message(0, model.gradient(weights, samples))))}
    replay.end(end)
    return end


def test_the_replay_refuses_other_bits_a_repeated_sample_and_a_lost_commit():
    end = take_first_step(replay := Replay(), [1, 2], [3])
    with pytest.raises(SoakFailure, match="between the ranks"):
        replay.end(end | {"digest": end["digest"] ^ 1})
    with pytest.raises(SoakFailure, match="repeats"):
        take_first_step(Replay(is_padded=True), [1, 2], [2])
    with pytest.raises(SoakFailure, match="a commit is lost"):
        take_first_step(Replay(), [1], committed=2)


def test_growth_is_told_from_coming_and_going():
    usage = Usage()
    for number in range(40):
        usage.add("agent", files=20 + number % 3)
    usage.check()
    for number in range(40):
        usage.add("launcher", files=5 + number // 25)
    with pytest.raises(SoakFailure, match="launcher has grown in files, from 5 to 6"):
        usage.check()
