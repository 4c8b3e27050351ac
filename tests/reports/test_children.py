"""Reports about scripts that use multiprocessing."""

import sys
import textwrap

import pytest

from tests.launch import jobs


def script(folder, code):
    (path := folder / "train.py").write_text(textwrap.dedent(code))
    return [sys.executable, path]


def test_run_from_a_script_without_a_main_guard_and_from_a_daemonic_process(tmp_path):
    """https://github.com/horovod/horovod/issues/2014 and https://github.com/horovod/horovod/issues/1564

    Horovod started its helpers with multiprocessing. That runs the script again, and a pool's worker may not do it.
    """
    code = """
        import multiprocessing
        import horovod, halay.numpy as hvd

        def train():
            hvd.init()
            return hvd.allgather_object(hvd.rank())

        def launch():
            hvd.gloo_built(), hvd.mpi_built()
            return horovod.run(train, np=2)

        print(launch())
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply(launch))
    """
    result = jobs.run(launcher=script(tmp_path, code))
    assert result.stdout.splitlines() == [b"[[0, 1], [0, 1]]"] * 2, result.stderr.decode()


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_workers_import_of_the_script_calls_init(tmp_path, method):
    """https://github.com/horovod/horovod/pull/1824

    A data loader that does not fork imports the script again in each worker, which repeats an init() at its top.
    """
    code = f"""
        import multiprocessing
        import halay.numpy as hvd

        hvd.init()
        if __name__ == "__main__":
            if hvd.rank() == 0:
                worker = multiprocessing.get_context({method!r}).Process(target=print)
                worker.start()
                worker.join()
                assert worker.exitcode == 0
            hvd.barrier()
    """
    result = jobs.run("-np", "2", *script(tmp_path, code))
    assert result.returncode == 1
    assert b'if __name__ == "__main__"' in result.stderr


def test_a_rank_may_hand_its_place_to_a_child(tmp_path):
    """Once it has called shutdown(), as a script does that runs each trial in a process of its own."""
    code = """
        import multiprocessing
        import halay.numpy as hvd

        def trial():
            hvd.init()
            print(hvd.allgather_object(hvd.rank()))
            hvd.shutdown()

        if __name__ == "__main__":
            trial()
            multiprocessing.get_context("spawn").Process(target=trial).start()
    """
    result = jobs.run("-np", "2", *script(tmp_path, code))
    assert jobs.output_of(1, result.stdout) == [b"[0, 1]"] * 2, result.stderr.decode()


def test_shutdown_while_a_forked_child_lives(tmp_path):
    """https://github.com/horovod/horovod/issues/1102

    shutdown() hung on a rank that had forked a process to load its data.
    """
    code = """
        import multiprocessing, time
        import halay.numpy as hvd

        for _ in range(2):
            hvd.init()
            multiprocessing.get_context("fork").Process(target=time.sleep, args=[600], daemon=True).start()
            print(hvd.allgather_object(hvd.rank()))
            hvd.shutdown()
    """
    result = jobs.run("-np", "2", *script(tmp_path, code))
    assert (result.returncode, jobs.output_of(1, result.stdout)) == (0, [b"[0, 1]"] * 2), result.stderr.decode()
