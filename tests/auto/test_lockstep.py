import pytest

from tests.auto.effects.jobs import auto, printed, start, tree


def test_rank_0_finishes_a_loop_that_the_others_leave_sooner(tmp_path):
    code = """
    import atexit
    atexit.register(lambda: os.system("echo exit >> ends.log"))
    try:
        for turn in range(2 if rank else 5):  # As a loop that is bounded by the clock.
            step()
        lockstep.can_meet and lockstep.meet("the evaluation")
        print(turn)
    finally:
        os.system("echo finally >> ends.log")
    """
    job, folder = start(tmp_path, code, 3)
    assert printed(job, stays_together=False) == ["4"]
    assert b"rank 0 has reached a step, but rank 1 has reached the evaluation" in job.stderr
    assert tree(folder) == {"ends.log": "finally\nexit\n"}


def test_rank_0_outlives_a_rank_that_fails_alone(tmp_path):
    code = """
    with open("train.log", "w") as log:
        assert rank == 0, "only here"
        step()
        log.write("done")
    """
    job, folder = start(tmp_path, code)
    printed(job, stays_together=False)
    assert b"rank 1 has failed with AssertionError: only here" in job.stderr
    assert tree(folder) == {"train.log": "done"}


def test_the_exit_status_is_rank_0s(tmp_path):
    job, _ = start(tmp_path, "sys.exit(3 + rank)")
    assert job.returncode == 3


def test_a_traceback_is_shown_once_and_is_the_scripts_own(tmp_path):
    code = 'open("missing/log.txt", "w")'
    job, plain = start(tmp_path, code)[0], start(tmp_path, code, 0)[0]
    assert job.returncode == 1
    assert job.stderr.count(b"Traceback") == 1
    assert plain.stderr in job.stderr


@pytest.mark.slow
def test_rank_0_still_saves_when_another_has_died(tmp_path):
    code = """
    if rank == 1:
        os._exit(0)
    try:
        step()
    finally:
        pathlib.Path("last.txt").write_text("saved")
    """
    job, folder = start(tmp_path, code)
    assert job.returncode != 0
    assert tree(folder) == {"last.txt": "saved"}


@pytest.mark.slow
@pytest.mark.parametrize("wait", ["step()", "del log"])
def test_ctrl_c_in_a_meeting_reaches_the_script_which_goes_on_alone(tmp_path, wait):
    code = f"""
    import signal
    from halay._runtime import current

    def interrupt_a_wait(_, frame):
        if frame.f_code.co_name == "_agree_and_run":
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    log = open("train.log", "w")
    try:
        while rank and not current.session.fault():
            time.sleep(0.01)
        if rank == 0:
            signal.signal(signal.SIGALRM, interrupt_a_wait)
            signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
            {wait}
            time.sleep(600)
    except KeyboardInterrupt:
        pathlib.Path("last.txt").write_text("saved")
    step()
    print("evaluated")
    """
    job, folder = start(tmp_path, code)
    assert printed(job, stays_together=False) == ["evaluated"]
    assert tree(folder)["last.txt"] == "saved"


def test_ranks_at_different_optional_places_let_rank_0_go_first(tmp_path):
    code = """
    met = [] if rank else [lockstep.meet_if_there("an extra save")]
    met.append(lockstep.meet_if_there("a save"))
    if rank == 2:
        met.append(lockstep.meet_if_there("a log line", is_minor=True))
    met.append(lockstep.meet_if_there("a load"))
    print([[list(each) for each in others] for others in lockstep.meet("the evaluation", met)])
    """
    everyone = [0, 1, 2]
    assert auto(tmp_path, code, 3)[0] == [str([[[0], *[everyone] * 2], [everyone] * 2, [everyone, [2], everyone]])]


def test_standard_input_reaches_every_rank(tmp_path):
    code = """
    see(input("Epochs? "), sys.stdin.readline().strip(), [line.strip() for line in sys.stdin], sys.stdin.isatty())
    attempt(input)
    """
    assert auto(tmp_path, code, input=b"3\nadam\na\nb\n")[0] == ["Epochs? 3 adam ['a', 'b'] False", "EOFError None"]


def test_unseeded_ranks_agree_and_a_seed_keeps_its_meaning(tmp_path):
    code = """
    import random
    import numpy as np
    see(random.random(), random.Random().random(), np.random.rand())
    see(np.random.default_rng().random(), np.random.RandomState().rand())
    see(list(set("abcdefghijklmnop")))
    random.seed(time.time()), np.random.seed(os.getpid())
    see(random.random(), np.random.rand(), np.random.default_rng(time.time_ns()).random())
    random.seed(1), np.random.seed(seed=1)
    see(random.random(), np.random.rand(), np.random.default_rng(1).random())
    """
    *unseeded, seeded = auto(tmp_path, code)[0]
    *others, plain = auto(tmp_path, code, 0)[0]
    assert seeded == plain
    assert not set(unseeded) & set(others)


@pytest.mark.slow
def test_unseeded_torch_agrees(tmp_path):
    code = """
    import torch
    see(torch.rand(2))
    torch.seed()
    see(torch.rand(2))
    torch.manual_seed(time.time_ns())
    see(torch.rand(2))
    see(list(torch.utils.data.DataLoader(range(8), batch_size=8, shuffle=True, num_workers=1)))
    """
    assert len(set(auto(tmp_path, code)[0])) == 4
