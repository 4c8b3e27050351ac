"""ElasticSampler, with ranks that are only played."""

import collections
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from halay.torch.elastic import ElasticSampler
from halay.torch.elastic import _sampler as module


def placed(rank, size):
    return mock.patch.multiple(module, rank=lambda: rank, size=lambda: size, is_initialized=lambda: True)


def train(length, position, size, batch_size, batches, counts_exactly=False, **options):
    """One generation. Returns the samples of each step, rank by rank, and where it ends."""
    shares, ends = [], []
    for rank in range(size):
        with placed(rank, size):
            sampler = ElasticSampler(range(length), seed=5)
            sampler.load_state_dict(position)
            loader = DataLoader(range(length), batch_size, sampler=sampler, collate_fn=list, **options)
            shares.append([])
            for index, batch in zip(range(batches), loader, strict=False):
                shares[-1].append(batch)
                sampler.record_batch(index, len(batch) if counts_exactly else batch_size)
            assert len(shares[-1]) == min(batches, len(loader))
            ends.append(sampler.state_dict())
    assert ends == ends[:1] * size
    return list(zip(*shares, strict=True)), ends[0]


@given(
    st.integers(0, 60),
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(0, 4)), max_size=5),
    st.integers(1, 5),
    st.booleans(),
)
def test_each_sample_is_trained_once_and_only_the_last_step_is_padded(length, generations, last_size, counts_exactly):
    steps, position = [], {"epoch": 3, "processed_num": 0}
    for generation in [*generations, (last_size, 3, 100)]:
        more, position = train(length, position, *generation, counts_exactly)
        steps += more
    in_turns = [sample for step in steps for turn in zip(*step, strict=True) for sample in turn]
    assert sorted(in_turns[:length]) == list(range(length))
    assert len(in_turns) - length < (len(steps[-1]) if steps else 1)
    assert position == {"epoch": 3, "processed_num": length}


@pytest.mark.parametrize(("left", "steps"), [(1, 1), (0, 0)])
def test_three_ranks_take_equally_many_steps_over_the_last_samples(left, steps):
    trained, _ = train(10, {"epoch": 0, "processed_num": 10 - left}, 3, 4, 100)
    assert len(trained) == steps


def test_samples_that_a_loader_has_only_prefetched_are_trained_later():
    first, position = train(24, {"epoch": 0, "processed_num": 0}, 2, 3, 1, num_workers=1, prefetch_factor=4)
    second, _ = train(24, position, 3, 3, 100)
    counts = collections.Counter(sample for step in first + second for batch in step for sample in batch)
    assert counts == dict.fromkeys(range(24), 1)


def test_set_epoch_at_the_top_of_the_loop_does_not_repeat_an_interrupted_epoch():
    with placed(0, 1):
        sampler = ElasticSampler(range(10))
        first = list(sampler)
        sampler.load_state_dict({"epoch": 0, "processed_num": 4})
        sampler.set_epoch(0)
        assert list(sampler) == first[4:]
        sampler.set_epoch(0)
        assert list(sampler) == first
        sampler.set_epoch(1)
        assert list(sampler) != first


def test_a_sampler_outside_any_state_follows_the_job_too():
    with placed(0, 2):
        sampler = ElasticSampler(range(6), shuffle=False)
    with placed(1, 3):
        assert (len(sampler), list(sampler)) == (2, [1, 4])


def test_keeping_count_never_walks_the_data_set():
    with placed(0, 2):
        sampler = ElasticSampler(range(10**15))
        sampler.record_batch(0, 4)
        sampler.load_state_dict(sampler.state_dict())
        assert len(sampler) == (10**15 - 8) // 2


def test_the_order_is_the_one_that_old_checkpoints_count_along():
    with placed(0, 1):
        assert list(ElasticSampler(range(10))) == [2, 8, 4, 9, 1, 6, 7, 3, 0, 5]
