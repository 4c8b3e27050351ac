"""A job on a real terminal."""

import contextlib
import os
import pty

from tests.launch.jobs import DEADLINE_SECONDS, HALAY_RUN, clean_environment, python, read_until, rows, started


@contextlib.contextmanager
def on_terminal(*arguments, shell=()):
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    launcher = ["setsid", "--ctty", *shell, *HALAY_RUN]
    environment = clean_environment(TERM="xterm")
    try:
        with started(*arguments, launcher=launcher, process_group=None, env=environment, **streams) as job:
            yield job, keyboard
    finally:
        os.close(keyboard)
        os.close(terminal)


def test_rank_0_can_prompt_and_ctrl_c_interrupts_each_rank_once():
    code = """
    try:
        print("hello", input("name? ") if rank == 0 else "nobody", sys.stdin.isatty())
        time.sleep(600)
    except KeyboardInterrupt:
        time.sleep(0.3)
        print("saved")
    """
    with on_terminal("-np", "2", "--grace-seconds", "60", *python(code)) as (job, keyboard):
        seen = read_until(keyboard, b"name? ")
        os.write(keyboard, b"Ada\n")
        seen += read_until(keyboard, b"hello Ada True")
        if b"False" not in seen:
            read_until(keyboard, b"False")
        os.write(keyboard, b"\x03")
        shown = rows(read_until(keyboard, b"stopped by SIGINT"))
        assert job.wait(DEADLINE_SECONDS) == 130
    assert sum(row.endswith("<stdout>:saved") for row in shown) == 2


def test_a_background_job_leaves_the_keyboard_to_the_shell():
    shell = ["bash", "-mc", '"$@" & wait', "bash"]
    with on_terminal("-np", "1", *python("print(sys.stdin.isatty(), 'end')"), shell=shell) as (_, keyboard):
        assert b"False end" in read_until(keyboard, b"end")


def test_two_tqdm_bars_leave_one_row_each():
    code = "import tqdm\nfor _ in tqdm.trange(50, mininterval=0, ascii=True, ncols=50): time.sleep(0.001)"
    with on_terminal("-np", "2", *python(code), shell=["sh", "-c", '"$@"; echo over', "sh"]) as (_, keyboard):
        shown = rows(read_until(keyboard, b"over"))
    assert sorted(row[:16] for row in shown if row) == ["[0]<stderr>:100%", "[1]<stderr>:100%", "over"]
