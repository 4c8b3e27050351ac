import subprocess
import sys

import numpy as np
import pytest

from tests.auto.tensorflow.jobs import KERAS_SCRIPTS, SCRIPTS, assert_divided, assert_equal, compare, functions, run
from tests.launch.remote import THREE

MAIN = [KERAS_SCRIPTS / "cnn.py", SCRIPTS / "tape_loop.py", SCRIPTS / "eager_gan.py"]
PARTINGS = {
    "batches_in_a_graph": "the ranks have different batches",
    "eager_batches": "the ranks have different batches",
    "places": "but rank 1 has reached a call of",
    "weights": "the ranks' weights of Sequential",
}


def test_fit_and_tape_loops_equal_one_process_and_rank_0_can_go_on_alone():
    _, job = compare(MAIN, 2, functions("parting", "batches_in_a_graph"))
    assert PARTINGS["batches_in_a_graph"] in job.output
    assert "Split: Sequential 'sequential' (18 calls), Net 'net' (12 calls)" in job.output
    assert "didn't pay" in job.output
    assert "Not split" not in job.output


@pytest.mark.slow
def test_on_three_ranks():
    compare(MAIN, 3)


@pytest.mark.slow
def test_on_several_hosts(cluster):
    compare(MAIN, ["-H", THREE], prefix=cluster.prefix())


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_other_styles(ranks):
    split = ["eager_module", "module_in_a_graph", "module_whose_call_is_a_function", "loop_in_a_graph"]
    split += ["gradients_of_inputs_and_features", "sparse_gradients"]
    targets = functions("styles", *split) + functions("parting", "labels")
    _, job = compare(targets, ranks, functions("styles", "compiled"))
    assert "jit_compile was turned off" in job.output
    assert "Not split" not in job.output
    assert "alone after" not in job.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("style", "reason"),
    [
        ("rows_that_mix", "depends on the other rows"),
        ("tensor_in_an_attribute", "keeps a tensor in its attribute `energy`"),
        ("tensor_in_a_global", "keeps a tensor in the variable KEPT"),
        ("numpy_noise", "gives another result each time"),
        ("static_batch_size", "needs to know the size of the batch"),
    ],
)
def test_a_model_that_cannot_be_split_has_its_layers_split(style, reason):
    _, job = compare([], 2, functions("styles", style))
    assert reason in job.output
    assert "Split: Dense" in job.output


@pytest.mark.slow
def test_jacobians_and_graph_gradients_are_computed_whole():
    _, job = compare([], 2, functions("styles", "jacobians"))
    assert "takes its Jacobian" in job.output
    assert "calls tf.gradients" in job.output


@pytest.mark.slow
@pytest.mark.parametrize("case", PARTINGS)
def test_ranks_that_differ_while_a_tape_is_pending(case):
    _, job = compare([], 3, functions("parting", case))
    assert PARTINGS[case] in job.output
    rows = job.rows[f"parting.py:{case}"]
    assert 16 in rows
    assert rows[-1] == 48


@pytest.mark.slow
def test_the_ranks_of_an_unseeded_script_agree_and_its_runs_differ():
    script = [SCRIPTS / "unseeded.py"]
    plain, first, second = run(script), run(script, 2), run(script, 2)
    assert_divided(plain, first, "unseeded.py", 2)
    assert "alone after" not in first.output
    assert len(np.unique([first.values["unseeded.py"], second.values["unseeded.py"]])) == 4


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_split_data_loads_a_share_of_each_batch(ranks):
    plain, job = compare([], ranks, functions("loading", "fit", "loops"), flag="--split-data")
    assert len(plain.rows["loading.py:fit"]) == 2000
    assert len(job.rows["loading.py:fit"]) == {2: 1000, 3: 688}[ranks]
    assert "alone after" not in job.output


@pytest.mark.slow
def test_split_data_says_when_every_rank_loads_everything():
    _, job = compare([SCRIPTS / "tape_loop.py"], 2, flag="--split-data")
    assert "Every rank loaded all of the data" in job.output


@pytest.mark.slow
def test_files_are_written_once_and_open_without_halay(tmp_path):
    script, folders = [SCRIPTS / "files.py"], [tmp_path / "plain", tmp_path / "auto"]
    for folder in folders:
        folder.mkdir()
    plain, job = run(script, cwd=folders[0]), run(script, 3, cwd=folders[1])
    assert_equal(plain, job, "files.py")
    assert "alone after" not in job.output
    assert "Server (3 calls)" in job.output
    names = [
        {path.relative_to(folder) for path in folder.rglob("*") if "tfevents" not in path.name} for folder in folders
    ]
    assert names[0] == names[1]
    assert len((folders[1] / "log.csv").read_text().splitlines()) == 3
    for graph in ("exported", "module"):
        content = (folders[1] / graph / "saved_model.pb").read_bytes()
        assert b"Halay" not in content
        assert b"PyFunc" not in content
    code = """if True:
        import sys
        sys.modules["halay"] = None
        import keras, tensorflow as tf
        x, module = tf.ones([96, 4]), tf.saved_model.load("module")
        assert keras.models.load_model("model.keras")(x).shape == (96, 1) and module.serve(x).shape == (96, 2)
        tf.lite.TFLiteConverter.from_saved_model("exported").convert()
    """
    subprocess.run([sys.executable, "-c", code], cwd=folders[1], check=True, timeout=300)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "framework"), [(KERAS_SCRIPTS / "cnn.py", "Keras"), (*functions("styles", "eager_module"), "TensorFlow")]
)
def test_shard_refuses_a_model_but_not_the_import(target, framework):
    job = run([*functions("loading", "loops"), target], 2, "--shard", status=1)
    assert "loading.py:loops" in job.values
    assert f"--shard spreads only PyTorch models, but this script has a {framework} model" in job.output
