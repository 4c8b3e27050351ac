"""Reports about elastic jobs."""

from tests.launch import jobs


def test_calls_that_were_in_flight_when_a_worker_died():
    """https://github.com/horovod/horovod/issues/3109 and https://github.com/horovod/horovod/pull/2167

    Their tensors stayed in memory after the reset, and the counter that named unnamed calls went on where it had been.
    """
    code = """
        import gc, weakref
        import numpy as np
        import halay.numpy as hvd

        hvd.init()
        held = []

        @hvd.elastic.run
        def train(state):
            gc.collect()
            print(hvd.size(), "ranks,", sum(array() is not None for array in held), "arrays")
            while state.step < 4:
                if state.step == 2 and rank == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
                arrays = [np.ones(1) for _ in range(4 - rank if (state.step, hvd.size()) == (2, 3) else 2)]
                held.extend(map(weakref.ref, arrays))
                names = ["first", None, None, None]
                handles = [hvd.allreduce_async_(array, op=hvd.Sum, name=name) for array, name in zip(arrays, names)]
                state.total += sum(int(hvd.synchronize(handle)[0]) for handle in handles)
                state.step += 1
                state.commit()
            return state.total

        print("total", train(hvd.elastic.ObjectState(step=0, total=0)))
    """
    result = jobs.run("-np", "3", "--min-np", "2", *jobs.python(code))
    expected = [b"3 ranks, 0 arrays", b"2 ranks, 0 arrays", b"total %d" % (2 * 2 * 3 + 2 * 2 * 2)]
    assert [jobs.output_of(worker, result.stdout) for worker in (0, 1)] == [expected] * 2, result.stderr.decode()
