from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import halay.tensorflow as hvd
from halay._graphs import instruction
from tests.tensorflow.modes import MODES, UNCOMPILED, assert_same, run

pytestmark = pytest.mark.ranks(2)


def inputs(*shape, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.integers(-4, 5, shape).astype(dtype) for _ in range(hvd.size())]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", MODES)
def test_every_collective(mode):
    def collectives(x):
        return [
            *(hvd.allreduce(x, op=op) for op in (hvd.Sum, hvd.Average, hvd.Min, hvd.Max, hvd.Product)),
            hvd.allreduce(tf.transpose(x), op=hvd.Sum, prescale_factor=0.5, postscale_factor=4, name="scaled"),
            hvd.grouped_allreduce([tf.reduce_sum(x), x[:0]], op=hvd.Sum),
            hvd.allgather(x),
            hvd.broadcast(x, 1),
            hvd.alltoall(x),
            hvd.reducescatter(x[:5], op=hvd.Sum),
            [hvd.rank_op(), hvd.local_rank_op(), hvd.size_op(), hvd.local_size_op(), hvd.process_set_included_op()],
        ]

    me, all_inputs = hvd.rank(), np.stack(inputs(6, 2))
    total = all_inputs.sum(0)
    expected = [
        *(total, total / np.float32(3), all_inputs.min(0), all_inputs.max(0), all_inputs.prod(0)),
        total.T * 2,
        [total.sum(), total[:0]],
        all_inputs.reshape(-1, 2),
        all_inputs[1],
        all_inputs[:, 2 * me : 2 * me + 2].reshape(-1, 2),
        np.array_split(total[:5], 3)[me],
        [np.int32(value) for value in (me, me, 3, 3, 1)],
    ]
    assert_same(run(mode, collectives, all_inputs[me]), expected)


@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
def test_every_dtype(mode):
    names = "float16 bfloat16 float64 complex64 complex128 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool"
    pairs = [inputs(70, dtype=tf.as_dtype(name).as_numpy_dtype) for name in names.split()]
    results = run(mode, lambda *xs: hvd.grouped_allreduce(xs, op=hvd.Sum), *(pair[hvd.rank()] for pair in pairs))
    assert_same(results, [first + second for first, second in pairs])


@pytest.mark.parametrize("mode", UNCOMPILED)
def test_rows_may_differ(mode):
    me = hvd.rank()
    mine = np.arange(3 + me, dtype=np.int64) + 10 * me

    def collectives(x, splits):
        slices = hvd.allreduce(tf.IndexedSlices(tf.cast(x, tf.float32), tf.range(tf.size(x)), [4]))
        return hvd.grouped_allgather([x, x[:me]]), hvd.alltoall(x, splits), tf.convert_to_tensor(slices)

    gathered, (received, counts), dense = run(mode, collectives, mine, np.array([[1, 2], [4, 0]][me]))
    assert [part.tolist() for part in gathered] == [[0, 1, 2, 10, 11, 12, 13], [10]]
    assert (received.tolist(), counts.tolist()) == [([0, 10, 11, 12, 13], [1, 4]), ([1, 2], [2, 0])][me]
    assert dense.tolist() == [5, 6, 7, 6.5]


def test_xla_explains_what_it_cannot_do():
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"\[1\] rows.*\[2\] rows .under XLA"):
        run("xla", hvd.allgather, np.ones(hvd.rank() + 1))
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot take splits"):
        run("xla", lambda x: hvd.alltoall(x, [1, 1]), np.ones(2))
    assert run("xla", hvd.allreduce, np.ones(2)).tolist() == [1, 1]


def test_an_input_that_is_used_again_is_not_overwritten():
    variable = tf.Variable(np.full(100_000, hvd.rank() + 1.0))

    @tf.function
    def step():
        doubled = variable * 2
        return hvd.allreduce(variable, op=hvd.Sum), hvd.allreduce(doubled, op=hvd.Sum), doubled + 0.5

    for _ in range(2):
        assert [float(result[-1]) for result in step()] == [3, 6, 2 * hvd.rank() + 2.5]


@pytest.mark.parametrize("mode", MODES)
def test_a_mismatch_raises_what_horovod_raises_and_the_job_goes_on(mode):
    with pytest.raises(tf.errors.FailedPreconditionError, match=r'allreduce "w": .*\(2, 3\).*\(3, 2\)'):
        run(mode, lambda x: hvd.allreduce(x, name="w"), np.ones((2 + hvd.rank(), 3 - hvd.rank())))
    with pytest.raises([tf.errors.FailedPreconditionError, tf.errors.InvalidArgumentError][hvd.rank()], match="bool"):
        run(mode, hvd.allreduce, np.ones(2, [float, bool][hvd.rank()]))
    assert run(mode, hvd.allreduce, np.array(hvd.rank() * 2.0)) == 1


def test_bad_input_on_one_rank_raises_on_all():
    for bad, error in ((None, ValueError), (tf.constant("text"), tf.errors.InvalidArgumentError)):
        with pytest.raises(error if hvd.rank() else tf.errors.FailedPreconditionError):
            hvd.allreduce(bad if hvd.rank() else 1.0)
    assert hvd.allreduce(1.0, op=hvd.Sum) == 2


@pytest.mark.parametrize("mode", MODES)
def test_join(mode):
    if hvd.rank() == 0:
        assert run(mode, hvd.allreduce, np.array(4.0)) == 2
    assert run(mode, hvd.join) == 0
    assert run(mode, hvd.allreduce, np.array(4.0)) == 4


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", ["eager", "function", "xla", "session"])
def test_process_sets(mode):
    pair = hvd.add_process_set([0, 2])
    facts = run(mode, lambda: [hvd.size_op(pair.process_set_id), hvd.process_set_included_op(pair.process_set_id)])
    assert facts == [2, hvd.rank() != 1]
    if pair.included():
        results = run(
            mode,
            lambda x: [hvd.allgather(x, process_set=pair), hvd.broadcast(x, 2, process_set=pair)],
            np.array([hvd.rank()]),
        )
        assert [result.tolist() for result in results] == [[0, 2], [2]]


def test_a_traced_function_never_reaches_another_set():
    own = [hvd.add_process_set([rank]) for rank in range(2)]
    function = tf.function(lambda: hvd.allreduce(1.0, process_set=own[hvd.rank()]))
    assert function() == 1
    for process_set in own:
        hvd.remove_process_set(process_set)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not registered"):
        function()


def test_compression_and_objects():
    for compression, dtype in ((hvd.Compression.fp16, tf.float16), (hvd.Compression.bf16, tf.bfloat16)):
        assert hvd.allreduce(0.1, compression=compression) == tf.cast(tf.constant(0.1, dtype), tf.float32) != 0.1
    assert hvd.broadcast_object_fn(1)({"rank": hvd.rank()}) == {"rank": 1}
    with tf.Graph().as_default():
        assert (hvd.broadcast_object(hvd.rank(), 1), hvd.allgather_object(hvd.rank())) == (1, [0, 1])


@pytest.mark.parametrize(
    "wrap", [lambda f: f, tf.function, tf.function(jit_compile=True)], ids=["eager", "function", "xla"]
)
def test_broadcast_variables(wrap):
    variables = [tf.Variable(np.full((2, 2), hvd.rank(), dtype)) for dtype in (np.float32, np.int64, bool)]
    wrap(lambda: hvd.broadcast_variables(iter(variables), 1))()
    assert all(np.all(variable.numpy() == 1) for variable in variables)
    with pytest.raises(tf.errors.FailedPreconditionError, match="0 tensor.*3 tensor"):
        wrap(lambda: hvd.broadcast_variables(variables[: 3 * hvd.rank()], 1))()
    with pytest.raises(RuntimeError, match="broadcast_variables"):
        hvd.broadcast_global_variables(0)


@pytest.mark.parametrize("name", [None, "asynchronous"])
def test_a_graph_of_a_later_format_asks_for_an_upgrade(name):
    with mock.patch.object(instruction, "_FORMAT", 99):
        traced = tf.function(lambda: hvd.allreduce(1.0, name=name)).get_concrete_function()
    with pytest.raises(tf.errors.InvalidArgumentError, match="in format 99.*Upgrade Halay"):
        traced()
