"""Whatever order the executor picks, the right ops pair up and none waits forever."""

import signal

import numpy as np
import pytest
import tensorflow as tf

import halay.tensorflow as hvd
from tests.launch import jobs
from tests.pool import ROOT
from tests.tensorflow.modes import run

COUNT = 12


def slowly(x, index):
    """The same value, after work whose length differs by rank, so that ops become ready in different orders."""
    work = tf.reduce_sum(tf.sin(x + tf.range(5000.0 * (index if hvd.rank() else COUNT - index))))
    return x + index + tf.minimum(tf.abs(work), 0)


def independent(x):
    return [hvd.allreduce(slowly(x, index), op=hvd.Sum) for index in range(COUNT)]


def named_in_opposite_orders(x):
    order = sorted(range(COUNT), reverse=bool(hvd.rank()))
    results = {index: hvd.allreduce(slowly(x, index), op=hvd.Sum, name=f"t{index}") for index in order}
    return [results[index] for index in range(COUNT)]


def in_branches(x):
    return [tf.cond(x < 9, lambda i=i: hvd.allreduce(slowly(x, i), op=hvd.Sum), lambda: x) for i in range(COUNT)]


def in_functions(x):
    inner = tf.function(lambda y: hvd.allreduce(y, op=hvd.Sum))
    return [inner(slowly(x, index)) for index in range(COUNT)]


def in_parallel_iterations(x):
    return tf.map_fn(
        lambda i: hvd.allreduce(slowly(x, 0) + i, op=hvd.Sum), tf.range(COUNT, dtype=x.dtype), parallel_iterations=10
    )


def under_one_name(x):
    return [hvd.allreduce(slowly(x, index), op=hvd.Sum, name="same") for index in range(COUNT)]


def under_one_name_in_branches(x):
    def branch(index):
        return tf.cond(x < 9, lambda: hvd.allreduce(slowly(x, index), op=hvd.Sum, name="same"), lambda: x)

    return [branch(index) for index in range(COUNT)]


def under_one_name_in_functions(x):
    inner = tf.function(lambda y: hvd.allreduce(y, op=hvd.Sum, name="same"))
    return [inner(slowly(x, index)) for index in range(COUNT)]


def in_nested_loops(x):
    def row(values):
        return tf.map_fn(lambda i: hvd.allreduce(slowly(x, 0) + i, op=hvd.Sum), values, parallel_iterations=10)

    return tf.reshape(tf.map_fn(row, tf.reshape(tf.range(COUNT, dtype=x.dtype), (3, -1)), parallel_iterations=10), [-1])


def check_all_orders():
    for function, modes in [
        (independent, ["function", "xla", "session"]),
        (named_in_opposite_orders, ["function", "session"]),
        (in_branches, ["function", "xla", "session"]),
        (under_one_name, ["function", "session"]),
        (under_one_name_in_branches, ["function", "session"]),
        (under_one_name_in_functions, ["function"]),
        (in_nested_loops, ["function", "session"]),
        (in_functions, ["function", "xla"]),
        (in_parallel_iterations, ["function", "xla", "session"]),
    ]:
        for mode in modes:
            results = run(mode, function, np.array(hvd.rank(), np.float32))
            assert np.array(results).tolist() == [1 + 2 * index for index in range(COUNT)], (function.__name__, mode)


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.slow
def test_no_order_deadlocks_or_pairs_wrongly(threads):
    code = "from tests.tensorflow.test_order import *; hvd.init(); check_all_orders(); print('done')"
    environment = jobs.clean_environment(TF_NUM_INTEROP_THREADS=str(threads), TF_NUM_INTRAOP_THREADS=str(threads))
    result = jobs.run("-np", "2", *jobs.python(code), env=environment, cwd=ROOT)
    assert result.stdout.count(b"done") == 2, result.stderr.decode()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["function", "xla"])
def test_a_result_that_one_rank_ignores_is_still_computed(mode):
    def function(x):
        total = hvd.allreduce(x, op=hvd.Sum) + hvd.allreduce(tf.constant(1.0, x.dtype), op=hvd.Sum, name="constant")
        return total if hvd.rank() == 0 else x

    assert run(mode, function, np.array(1.0)) == [4, 1][hvd.rank()]


@pytest.mark.ranks(2)
def test_one_rank_may_trace_again_or_run_eagerly():
    function = tf.function(lambda x: hvd.allreduce(tf.reduce_sum(x), op=hvd.Sum))
    for step in range(1, 4):
        assert function(tf.ones(step if hvd.rank() else 1)) == step + 1
    assert (function if hvd.rank() else function.python_function)(tf.ones(1)) == 2


def test_a_dead_peer_raises_what_horovod_raises():
    code = """
        from tests.tensorflow.modes import *
        import halay.tensorflow as hvd
        hvd.init()
        if rank == 1:
            signal.setitimer(signal.ITIMER_REAL, 1)
            time.sleep(60)
        for mode in ['session', 'eager', 'function', 'xla']:
            try:
                run(mode, hvd.allreduce, np.ones(2))
            except tf.errors.UnknownError as error:
                print(mode, 'died while rank 0 waited' in error.message)
    """
    result = jobs.run("-np", "2", "sh", "-c", '"$@"; true', "sh", *jobs.python(code), cwd=ROOT)
    assert jobs.output_of(0, result.stdout) == [b"session True", b"eager True", b"function True", b"xla True"]


@pytest.mark.ranks(2)
def test_ctrl_c_ends_an_eager_wait(tmp_path):
    hvd.barrier()
    if hvd.rank() == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            hvd.allreduce(1.0)
        (tmp_path / "interrupted").touch()
    jobs.wait_until((tmp_path / "interrupted").exists)


@pytest.mark.slow
def test_a_script_may_end_while_its_pipeline_prefetches():
    code = """
        import tensorflow as tf, halay.tensorflow as hvd
        hvd.init()
        values = iter(tf.data.Dataset.range(10**7).map(lambda i: hvd.allreduce(i, name='data')).prefetch(8))
        print([int(next(values)) for _ in range(3)])
        hvd.barrier()
    """
    result = jobs.run("-np", "2", *jobs.python(code))
    assert (result.returncode, result.stdout.count(b"[0, 1, 2]")) == (0, 2), result.stderr.decode()


@pytest.mark.ranks(2)
def test_a_session_can_ignore_a_name_scope_that_differs_by_rank():
    with tf.Graph().as_default(), tf.name_scope(f"tower_{hvd.rank()}"):
        x = tf.constant([1.0, 2.0]) * (hvd.rank() + 1)
        with hvd.DistributedGradientTape(tf.GradientTape(persistent=True)) as tape:
            tape.watch(x)
            loss = tf.reduce_sum(x * x)
        ops = [
            hvd.allreduce(x, ignore_name_scope=True),
            hvd.grouped_allreduce([x], ignore_name_scope=True)[0],
            hvd.reducescatter(x, ignore_name_scope=True),
            hvd.allgather(x, ignore_name_scope=True),
            hvd.broadcast(x, 1, ignore_name_scope=True),
            hvd.alltoall(x, ignore_name_scope=True),
            tf.cond(x[0] > 0, lambda: hvd.allreduce(x, ignore_name_scope=True), lambda: x),
            tape.gradient(loss, x, use_generic_names=True),
            tape.get_local_and_global_gradients(loss, [x], use_generic_names=True)[1][0][1],
        ]
        ops += tf.gradients(ops[0], x, x)
        with tf.compat.v1.Session() as session:
            found = [each.tolist() for each in session.run(ops)]
    mean, me = [1.5, 3], hvd.rank()
    assert found[:7] == [mean, mean, [mean[me]], [1, 2, 2, 4], [2, 4], [me + 1, 2 * (me + 1)], mean]
    assert found[7:] == [[3, 6], [3, 6], mean]
