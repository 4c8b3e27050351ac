import jax
import jax.numpy as jnp
import numpy as np
import pytest

import halay.jax as hvd
from tests.jax.modes import assert_trees_close, every_mode, values


def tree_of(rank, rows):
    return {"layer": [values(rank, rows, 2), None], "count": values(rank, rows, dtype=np.int32)}


def over_ranks(function, rows):
    return jax.tree.map(lambda *leaves: function(leaves), *(tree_of(rank, rows) for rank in range(hvd.size())))


@pytest.mark.ranks(2, 3)
@every_mode
def test_results_equal_numpys(mode):
    rank, size = hvd.rank(), hvd.size()

    def everything(even, odd):
        return (
            hvd.allreduce(odd, op=hvd.Sum, prescale_factor=2, postscale_factor=3),
            hvd.allreduce(odd, op=hvd.Max),
            hvd.allreduce(odd["layer"][0]),
            hvd.allgather(odd),
            hvd.broadcast(odd, root_rank=1),
            hvd.reducescatter(odd, op=hvd.Sum),
            hvd.alltoall(even),
        )

    expected = (
        over_ranks(lambda xs: 6 * sum(xs), 7),
        over_ranks(lambda xs: np.max(xs, 0), 7),
        over_ranks(lambda xs: np.mean(xs, 0), 7)["layer"][0],
        over_ranks(np.concatenate, 7),
        tree_of(1, 7),
        over_ranks(lambda xs: np.array_split(sum(xs), size)[rank], 7),
        over_ranks(lambda xs: np.concatenate([np.split(x, size)[rank] for x in xs]), 6),
    )
    assert_trees_close(mode(everything)(tree_of(rank, 6), tree_of(rank, 7)), expected)


@pytest.mark.ranks(2)
@every_mode
def test_every_kind_of_leaf_travels(mode):
    def leaves(rank):
        dtypes = (jnp.bool_, jnp.int8, jnp.bfloat16, jnp.complex64, jnp.float8_e4m3fn)
        return [np.full((2, 3), rank, dtype) for dtype in dtypes] + [np.zeros((2, 0), np.float32)]

    def move(tree, key):
        scalar, key = hvd.broadcast((hvd.rank() + 0.5, key), 1)
        return hvd.alltoall(tree), hvd.allreduce(tree[0][0].T, op=hvd.Max), scalar, key, hvd.allreduce({})

    exchanged, any_true, scalar, key, empty = mode(move)(leaves(hvd.rank()), jax.random.key(hvd.rank()))
    assert [x.dtype for x in exchanged] == [x.dtype for x in leaves(0)]
    assert_trees_close(exchanged, [np.stack([a[0], b[0]]) for a, b in zip(leaves(0), leaves(1), strict=True)])
    assert any_true.all() and scalar == 1.5 and key == jax.random.key(1) and empty == {}


@pytest.mark.ranks(2)
def test_a_transposed_operand_keeps_its_layout_and_its_value():
    x = jnp.asarray(values(hvd.rank(), 3, 4))
    result = jax.jit(lambda x: hvd.allgather(x.T).T)(x)
    assert_trees_close((result, x), (np.hstack([values(0, 3, 4), values(1, 3, 4)]), values(hvd.rank(), 3, 4)))


@pytest.mark.ranks(3)
def test_eager_calls_may_be_ragged():
    rank = hvd.rank()
    assert hvd.allgather({"a": jnp.full(rank, rank)})["a"].tolist() == [1, 2, 2]
    (numbers, halves), received = hvd.alltoall((jnp.full(4, rank), jnp.full((4, 1), rank / 2)), jnp.array([0, 1, 2]))
    assert received.tolist() == [rank] * 3
    assert numbers.tolist() == (halves[:, 0] * 2).tolist() == np.repeat([0, 1, 2], rank).tolist()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("compression", "rounded"), [("none", 1 + 2**-9 + 2**-12), ("fp16", 1 + 2**-9), ("bf16", 1)])
def test_compression_rounds_floats_only(compression, rounded):
    reduce = jax.jit(lambda tree: hvd.allreduce(tree, compression=getattr(hvd.Compression, compression)))
    number, integer = reduce((1 + 2**-9 + 2**-12, 100_001))
    assert (number.dtype, float(number), int(integer)) == (np.float32, rounded, 100_001)


@pytest.mark.ranks(3)
def test_process_sets():
    outer = hvd.add_process_set([0, 2])

    def both(x):
        return hvd.allgather(x, process_set=outer), hvd.broadcast(x, 2, process_set=outer)

    if outer.included():
        assert_trees_close(jax.jit(both)(jnp.array([hvd.rank()])), (np.array([0, 2]), np.array([2])))
    else:
        with pytest.raises(ValueError, match="not part of"):
            both(jnp.ones(1))
    assert hvd.remove_process_set(outer)


@pytest.mark.ranks(2)
def test_control_flow():
    def total(x):
        return hvd.allreduce(x, op=hvd.Sum)

    @jax.jit
    def run(x, flag):
        return (
            jax.lax.cond(flag, total, lambda x: x, x),
            jax.lax.scan(lambda carry, _: (total(carry), None), x, length=3)[0],
            jax.lax.while_loop(lambda x: x < 20, total, x),
        )

    x = jnp.float32(hvd.rank() + 1)
    assert run(x, True) == (3, 12, 24)
    assert run(x, False) == (x, 12, 24)


@pytest.mark.ranks(2)
@every_mode
def test_vmap_equals_a_loop_whichever_axis_a_rank_maps(mode):
    def everything(x):
        moved = hvd.broadcast(x, 1), hvd.allgather(x), hvd.alltoall(x), hvd.reducescatter(x)
        return hvd.allreduce((x, jnp.ones(2))), moved

    batch = values(hvd.rank(), 3, 4)
    expected = jax.tree.map(lambda *xs: np.stack(xs), *map(everything, batch))
    mapped = mode(jax.vmap(everything, in_axes=hvd.rank()))(batch.T if hvd.rank() else batch)
    assert_trees_close(mapped, expected)
