"""Reports about starting and ending jobs."""

import os
import signal
import subprocess

import pytest

from tests.launch import jobs


def test_ctrl_c_in_the_shell_script_that_started_a_job_in_the_background(tmp_path):
    """https://github.com/horovod/horovod/issues/1821

    A script ran `nohup horovodrun ... &` and then `tail -f`. Ctrl-C ended the training along with `tail`.
    """
    code = f"""
        print('ready')
        while not os.path.exists({str(tmp_path / "go")!r}):
            time.sleep(0.01)
        print('trained')
    """
    shell = ["sh", "-c", 'nohup "$@" & exec sleep 600', "sh", *jobs.HALAY_RUN]
    with jobs.started("-np", "2", *jobs.python(code), launcher=shell) as process:
        try:
            jobs.read_until(process.stdout.fileno(), b"ready\n", 2)
            os.killpg(process.pid, signal.SIGINT)
            assert process.wait(jobs.DEADLINE_SECONDS) == -signal.SIGINT
            with pytest.raises(subprocess.TimeoutExpired):
                process.communicate(timeout=0.5)
        finally:
            (tmp_path / "go").touch()
        assert process.communicate(timeout=jobs.DEADLINE_SECONDS)[0].count(b"trained\n") == 2
