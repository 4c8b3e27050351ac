"""A plain script gives its own result with --shard, while each rank holds only its share of the state."""

import re

import pytest

from tests.auto.shard.jobs import assert_same, cases_of, command, run
from tests.launch.jobs import HALAY_RUN
from tests.launch.remote import THREE

CASES = cases_of("training") + cases_of("checkpoints")


def both_ways(tmp_path, ranks, script, cases, **options):
    plain, spread = tmp_path / "plain", tmp_path / "spread"
    plain.mkdir()
    spread.mkdir()
    run(command(script, plain, *cases))
    report = run(command(script, spread, *cases), ranks, **options).stderr
    for case in cases:
        assert_same(case, spread, plain, ranks if isinstance(ranks, int) else 3)
    return report


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_every_case_equals_the_plain_script(tmp_path, ranks):
    report = both_ways(tmp_path, ranks, "everything", CASES)
    assert re.search(r"Split: Sequential \(\d\d calls\).* Language \(", report)
    assert "Spread: 1.0 MiB of the largest model's 1.1 MiB of parameters" in report


@pytest.mark.slow
@pytest.mark.parametrize(("case", "ranks"), [("small_gpt2", 3), ("distilgpt2", 2)])
def test_a_pretrained_model_is_tuned_and_saved(tmp_path, case, ranks):
    pytest.importorskip("transformers")
    assert "GPT2Model (" in both_ways(tmp_path, ranks, "pretrained", [case])


@pytest.mark.slow
def test_on_several_hosts(tmp_path, cluster):
    cases = ["tied_transformer", "by_hand", "rows_that_choose_their_layers", "resuming", "safetensors"]
    report = both_ways(tmp_path, ["-H", THREE], "everything", cases, launcher=[*cluster.prefix(), *HALAY_RUN])
    assert "Language (" in report
