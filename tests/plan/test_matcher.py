import random

import pytest

from halay._plan.fusion import fuse, travelling_tensors
from halay._plan.matcher import Matcher, Verdict
from halay._plan.members import Members
from halay._plan.posts import Announcement, Stance, decode_post, encode_post
from halay._request import ANY_ROWS, Kind, ReduceOp, Signature, TensorSpec

JOIN = Announcement(None, Signature(Kind.JOIN), stance=Stance.WAITS)
BARRIER = Announcement(None, Signature(Kind.BARRIER), stance=Stance.WAITS)


def members(size):
    return Members(tuple(range(size)), tuple(f"node{rank // 4 + 1}" for rank in range(size)))


def signature(*shapes, kind=Kind.ALLREDUCE, dtype="float32", **fields):
    return Signature(kind, tuple(TensorSpec(dtype, 4, shape) for shape in shapes or [(2,)]), **fields)


def request(label, stance=Stance.CONTINUES):
    return Announcement(label, signature(), stance=stance)


def outcomes(matches):
    return [(match.key, match.verdict) for match in matches]


@pytest.mark.parametrize("seed", range(150))
def test_a_call_is_decided_once_in_the_round_that_completes_it(seed):
    rng = random.Random(seed)
    size = rng.randint(1, 6)
    names = [f"t{index}" for index in range(rng.randint(1, 15))]
    odd = {name: rng.randrange(size) for name in names if rng.random() < 0.2}
    scripts = []
    for member in range(size):
        own = rng.sample(names, len(names) if rng.random() < 0.6 else rng.randint(0, len(names)))
        calls = [Announcement(n, signature((3,) if odd.get(n) == member else (2,)), bytes([member])) for n in own]
        scripts.append([*calls, JOIN])
    matcher, posted, joined, decided = Matcher(members(size)), {}, set(), set()

    while any(scripts):
        posts = []
        for member, script in enumerate(scripts):
            count = rng.randint(0, 4)
            post, scripts[member] = script[:count], script[count:]
            posts.append(decode_post(encode_post(post)))
            for entry in post:
                (joined if entry is JOIN else posted.setdefault(entry.label, set())).add(member)
        matches = matcher.advance(posts)

        if len(joined) == size:
            assert matches.pop().key is Kind.JOIN
        complete = {name for name, senders in posted.items() if len(senders | joined) == size} - decided
        assert sorted(match.key for match in matches) == sorted(complete)
        for match in matches:
            senders = posted[match.key]
            assert match.payloads == [bytes([member]) if member in senders else None for member in range(size)]
            differs = odd.get(match.key) in senders and len(senders) > 1
            assert match.verdict is (Verdict.MISMATCH if differs else Verdict.RUN)
        decided |= complete
    assert decided == set(posted)
    assert matcher.advance([[]] * size) == []


def test_a_barrier_passes_unmatched_requests():
    matcher = Matcher(members(2))
    assert outcomes(matcher.advance([[request("a"), BARRIER], [BARRIER]])) == [(Kind.BARRIER, Verdict.RUN)]
    assert matcher.missing("a") == [1]


def test_a_name_that_is_used_again_pairs_in_order():
    matcher = Matcher(members(2))
    first, second = Announcement("a", signature((1,))), Announcement("a", signature((2,)))
    assert matcher.advance([[first, second], []]) == []
    assert [match.signature for match in matcher.advance([[], [first, second]])] == [first.signature, second.signature]


def test_a_number_does_not_pair_with_its_text():
    assert Matcher(members(2)).advance([[request(1)], [request("1")]]) == []


def test_a_yielding_request_is_withdrawn_only_when_every_rank_is_stuck():
    matcher = Matcher(members(3))
    assert matcher.advance([[request("grads", Stance.YIELDS)], [BARRIER], [request("other")]]) == []
    (match,) = matcher.advance([[], [], [BARRIER]])
    assert (match.key, match.verdict, match.payloads) == ("grads", Verdict.WITHDRAWN, [b"", None, None])
    assert outcomes(matcher.advance([[BARRIER], [], []])) == [(Kind.BARRIER, Verdict.RUN)]
    assert matcher.missing("grads") == [0, 1, 2]


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        (
            signature((10, 4)),
            signature((10, 5)),
            ": rank 0 (node1) has shape (10, 4), rank 1 (node1) has shape (10, 5)",
        ),
        (signature(), signature(dtype="int32"), "has dtype float32, rank 1 (node1) has dtype int32"),
        (signature(), signature(op=ReduceOp.Max), "has op Sum, rank 1 (node1) has op Max"),
        (signature(root=0), signature(root=1), "has root_rank 0, rank 1 (node1) has root_rank 1"),
        (signature(), signature(prescale=0.5), "has prescale_factor 1.0, rank 1 (node1) has prescale_factor 0.5"),
        (signature(), signature(kind=Kind.ALLGATHER), "has called allreduce, rank 1 (node1) has called allgather"),
        (signature((1,)), signature((1,), (1,)), "has 1 tensor(s), rank 1 (node1) has 2 tensor(s)"),
        (signature((1,), (2,)), signature((1,), (3,)), ", tensor 1: rank 0 (node1) has shape (2,)"),
        (signature((1,), names=("w",)), signature((2,), names=("w",)), ', tensor "w": rank 0 (node1) has shape (1,)'),
        (signature(names=("w",)), signature(names=("v",)), 'has "w", rank 1 (node1) has "v"'),
        (signature((ANY_ROWS, 1)), signature((ANY_ROWS, 2)), "has shape (any, 1), rank 1 (node1) has shape (any, 2)"),
    ],
)
def test_a_mismatch_names_the_call_and_each_value(ours, theirs, message):
    (match,) = Matcher(members(2)).advance([[Announcement("fc", ours)], [Announcement("fc", theirs)]])
    assert match.verdict is Verdict.MISMATCH
    assert match.error.startswith('allreduce "fc"')
    assert message in match.error


def test_a_mismatch_among_many_ranks_stays_short():
    posts = [[Announcement(7, signature((5 if member == 2 else 4,)))] for member in range(64)]
    assert Matcher(members(64)).advance(posts)[0].error == (
        "allreduce #7: ranks 0, 1, 3-63 (node1, node2, node3, ...) have shape (4,), rank 2 (node1) has shape (5,)"
    )


def test_only_neighbours_on_one_route_are_fused():
    reduce, gather = signature(), signature(kind=Kind.ALLGATHER)
    from_0, from_1 = (signature(kind=Kind.BROADCAST, root=root) for root in (0, 1))
    plan = [reduce, signature(op=ReduceOp.Max), gather, gather, from_0, from_0, from_1, reduce]
    assert list(fuse(plan)) == [[0, 1], [2], [3], [4, 5], [6], [7]]


def test_a_tensor_travels_if_any_rank_marks_it():
    assert travelling_tensors([b"\1\0\0\4", None, b"\0\0\5\4"]) == [0, 2]
    assert travelling_tensors([b"\0\0", b"\1\1"]) is None
    assert travelling_tensors([b"", None]) is None


@pytest.mark.parametrize("seed", range(30))
def test_calls_that_all_submit_in_one_order_run_in_that_order(seed):
    rng = random.Random(seed)
    scripts = [[request(number) for number in range(20)] for _ in range(3)]
    matcher, ran = Matcher(members(3)), []
    while any(scripts):
        posts = [[script.pop(0) for _ in range(min(len(script), rng.randint(0, 3)))] for script in scripts]
        ran += [match.key for match in matcher.advance(posts)]
    assert ran == list(range(20))
