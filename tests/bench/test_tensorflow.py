"""What the measurement of TensorFlow relies on."""

import subprocess
import sys
import textwrap

import keras
import pytest

from halay._bench.rank import WrongResult, keras_models
from halay._bench.rank.lockstep import Lockstep
from halay._bench.rank.tensorflow_backends import TensorFlowBackend


@pytest.mark.parametrize("part", ["tape", "fit"])
def test_training_that_skips_the_exchange_is_caught(tmp_path, part):
    class Idle(TensorFlowBackend):
        exchanges = True

        def __init__(self):
            self.rank, self.size = 0, 2

    with pytest.raises(WrongResult, match="gradient of weight 0"):
        Idle().prepare_training(part, "conv", Lockstep(tmp_path / "counters", 0, 1))


def test_the_models_are_those_that_the_docs_describe():
    weights = {name: keras_models.build(keras, name).count_params() for name in keras_models.MODELS}
    assert weights == {"conv": 21_840, "wide": 5_824_522, "deep": 839_690}


@pytest.mark.slow
def test_a_thread_that_polls_is_background_and_the_compute_thread_is_not(tmp_path):
    # In a process of its own, since TensorFlow's pools are sized once. Only CPU clocks are compared.
    script = """
        import pathlib, threading, time
        from halay._bench.rank.tensorflow_backends import TensorFlowBackend
        from halay._bench.rank.lockstep import Lockstep

        folder = pathlib.Path()
        blocks = TensorFlowBackend(folder).prepare_training("tape", "wide", Lockstep(folder / "counters", 0, 1))
        blocks.time_alone(1)

        def background_share(work):
            background, total = blocks._background_cpu_seconds(), time.process_time()
            work()
            return (blocks._background_cpu_seconds() - background) / (time.process_time() - total)

        def poll():
            while time.thread_time() < 0.3:
                pass
            has_polled.set()
            threading.Event().wait()

        has_polled = threading.Event()
        print(background_share(lambda: blocks.time_alone(10)))
        print(background_share(lambda: (threading.Thread(target=poll, daemon=True).start(), has_polled.wait())))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stderr
    of_steps, of_polling = map(float, finished.stdout.split())
    assert of_steps < 0.1 < 0.5 < of_polling


def test_the_mirrored_strategy_is_left_out_where_there_is_a_network(isolated):
    script = (
        "from halay._bench.contestants import line_up\n"
        "print([absence.key for absence in line_up(2, ['tape'], ['mirrored'])[1]])"
    )
    add_network = ["sh", "-c", 'ip link add near type veth peer name far && ip link set near up && exec "$@"', "sh"]
    for prefix, absent in [([], "[]"), (add_network, "['mirrored']")]:
        assert subprocess.check_output([*isolated, *prefix, sys.executable, "-c", script], text=True).strip() == absent
