"""How a job's output and its ranks' counts become a plot."""

import pytest

from halay._cluster.node.job_watch import Series, Watch, find_rate


@pytest.mark.parametrize(
    ("line", "rate"),
    [
        ("[0]<stdout>:1280 images on 2 ranks in 3.1 s: 412.9 images/s", ("images/s", 412.9)),
        ("Iter #3: 52.1 img/sec per CPU", ("img/s", 52.1)),
        ("Img/sec per CPU: 52.1 +-1.0", ("img/s", 52.1)),
        ("RunningAvgSamplesPerSec=40.5, CurrSamplesPerSec=52.1", ("samples/s", 52.1)),
        ("{'train_samples_per_second': 8.25, 'epoch': 1}", ("samples/s", 8.25)),
        ("512 samples/s, loss: 0.3", ("samples/s", 512)),
        ("step 10 tokens/s: 1,234,567.5", ("tokens/s", 1234567.5)),
        ("tokens/s/gpu=3e+04", ("tokens/s", 30000)),
        ("12.5k tokens/s", ("tokens/s", 12500)),
        ("\x1b[32m7\x1b[0m steps per second", ("steps/s", 7)),
        (" 40%|####  | 4/10 [00:01<00:01,  3.95it/s, loss=0.3]", ("it/s", 3.95)),
        (" 40%|####  | 4/10 [00:10<00:15,  2.50s/it]", ("it/s", 0.4)),
        ("0/10 [00:00<?, ?it/s]", None),
        ("0.00s/it", None),
        ("link Mbit/s: 940", None),
        ("100 samples/step", None),
        ("Total img/sec on 2 CPU(s): 104.2", None),
    ],
)
def test_rates(line, rate):
    assert find_rate(line) == rate


def test_the_first_unit_is_followed_across_cut_lines(tmp_path):
    with open(tmp_path / "log", "ab", buffering=0) as output, open(tmp_path / "log", "rb") as log:
        watch = Watch(log)
        output.write(b"10 samples/s\r30 samples/s\n5 it/s\n12")
        watch.read_log(1)
        output.write(b"34 samples/s\n")
        watch.read_log(2)
        watch.read_log(3)
        output.write(b"111111 samples/s\n" * 30_000)
        watch.read_log(4)
    assert watch.fields()["throughput"] == [{"unit": "samples/s", "points": [(1, 20), (2, 1234), (4, 111110)]}]


def test_collectives_are_counted_by_process():
    watch = Watch(None)
    for seconds, counts in [(1, {7: 10}), (3, {7: 30, 8: 500}), (4, {7: 30, 8: 500}), (5, {9: 4}), (6, {9: 1})]:
        watch.note_ranks(seconds, [{"host": "a", "pid": pid, "collectives": count} for pid, count in counts.items()])
    assert watch.fields()["throughput"] == [{"unit": "collectives/s", "points": [(3, 10), (4, 0)]}]


def test_a_long_series_stays_small_and_keeps_its_mean():
    series = Series()
    for second in range(20_000):
        series.add(second, 100 * (second % 2))
    assert 300 <= len(series.points) <= 600 and {rate for _, rate in series.points} == {50}
    assert series.points[0][0] < 100 and series.points[-1][0] > 19_900
