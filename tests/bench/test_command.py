import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from halay._bench.collectives import EXCHANGES
from halay._bench.sizes import parse_size
from tests.bench.fake_mpi import HYDRA, install_fake_mpi
from tests.requirements import unavailable

BENCH = [sys.executable, "-m", "halay", "bench"]


def without(*packages):
    """Code that hides them from the import system. A None in `sys.modules` would break SciPy, which Keras imports."""
    return (
        "from importlib.machinery import PathFinder\n"
        "find = PathFinder.find_spec\n"
        f"PathFinder.find_spec = lambda name, *rest: None if name in {packages} else find(name, *rest)\n"
    )


NO_FRAMEWORK = without("torch", "tensorflow")


def bench(folder, arguments, prefix=(), environment=None):
    output = folder / "results.json"
    finished = subprocess.run(
        [*prefix, *BENCH, "--repeats=2", "--turn-seconds=0.005", f"--json={output}", *arguments.split()],
        env={**os.environ, **(environment or {})},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert output.exists(), finished.stderr
    return finished, json.loads(output.read_text())


def at_start_up(folder, code):
    """An environment in which every Python process runs `code` first."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}


def names(rows):
    return {row["contestant"] for row in rows}


@pytest.mark.slow
def test_measures_allreduce_and_training_beside_gloo(tmp_path):
    finished, results = bench(
        tmp_path, "--parts=allreduce,training --peers=gloo --sizes=4,1MiB --models=deep,transformer"
    )
    assert finished.returncode == 0, finished.stdout
    assert [(row["size"], row["contestant"], len(row["seconds"]["repeats"])) for row in results["allreduce"]] == [
        (size, name, 2) for size in (4, 1 << 20) for name in ("halay.torch", "halay.numpy", "Gloo", "copy")
    ]
    assert {row["compared_with"] for row in results["allreduce_ratios"]} == {"halay.torch"}
    assert [(row["model"], row["contestant"]) for row in results["training"]] == [
        (model, name)
        for model in ("deep", "transformer")
        for name in ("halay.torch", "halay.torch sharded", "Gloo", "control")
    ]
    gloo_lines = [line for line in finished.stdout.splitlines() if line.startswith("| Gloo")]
    assert len(gloo_lines) == 3
    assert f"{results['training'][2]['efficiency']['median']:.2f}" in gloo_lines[2]
    assert "%, " in finished.stderr and "] training the deep model" in finished.stderr


@pytest.mark.slow
def test_measures_tensorflow_without_torch(tmp_path):
    environment = at_start_up(tmp_path, without("torch"))
    finished, results = bench(tmp_path, "--parts=tape,fit --peers=none --models=conv", (), environment)
    assert finished.returncode == 0, finished.stdout
    assert [(row["part"], row["contestant"]) for row in results["training"]] == [
        (part, name) for part in ("tape", "fit") for name in ("halay.tensorflow", "TensorFlow control")
    ]
    assert results["absent"] == []
    fit_table = finished.stdout.partition("Training with Keras fit.")[2]
    assert f"{results['training'][2]['efficiency']['median']:.2f} (" in fit_table


@pytest.mark.slow
@pytest.mark.parametrize("has_tf_keras", [True, False])
def test_measures_beside_the_mirrored_strategy(tmp_path, isolated, has_tf_keras):
    environment = at_start_up(tmp_path, without("torch") if has_tf_keras else without("torch", "tf_keras"))
    finished, results = bench(tmp_path, "--parts=tape,fit --peers=mirrored --models=conv", isolated, environment)
    assert finished.returncode == 0, finished.stdout
    parts = [row["part"] for row in results["training"] if row["contestant"] == "MultiWorkerMirrored"]
    assert parts == (["tape", "fit"] if has_tf_keras else ["tape"])
    assert "does not work with Keras 3" in finished.stdout
    assert ("so it runs on tf_keras" if has_tf_keras else "pip install tf_keras") in finished.stdout


@pytest.mark.parametrize(
    ("ranks", "peers", "families"),
    [(2, "mpich,openmpi", {"MPICH", "Open MPI"}), (4, "openmpi", {"Open MPI"})],
)
def test_measures_beside_mpi(tmp_path, isolated, ranks, peers, families):
    arguments = f"-np {ranks} --parts=allreduce,collectives --peers={peers} --sizes=4,64KiB"
    finished, results = bench(tmp_path, arguments, isolated, at_start_up(tmp_path, NO_FRAMEWORK))
    for absence in results["absent"]:
        if absence["key"] in peers.split(","):
            unavailable(absence["reason"])
    assert finished.returncode == 0, finished.stdout
    assert {name.rpartition(" ")[0] for name in names(results["allreduce"])} >= families
    for family in families:
        rows = [row for row in results["collective_ratios"] if row["contestant"].startswith(family)]
        calls = {(row["collective"], "new output" in row["contestant"]) for row in rows if row["size"] == 64 << 10}
        assert calls == {(name, is_new) for name in EXCHANGES for is_new in (True, False)} - {("broadcast", True)}
    for each in results["contestants"]:
        assert ("MALLOC_MMAP_MAX_" in each["environment"]) == (each["backend"] == "mpi")
    lost = {(row["contestant"], row["size"]) for row in results["allreduce_ratios"] if row["ratio"]["median"] < 0.9}
    listed = {(row["peer"], parse_size(row["case"])) for row in results["losses"] if row["what"] == "allreduce"}
    assert {(name, size) for name, size in lost if name != "copy"} <= listed


@pytest.mark.slow
def test_measures_the_other_collectives_and_dtypes_beside_gloo(tmp_path):
    finished, results = bench(tmp_path, "-np 3 --parts=collectives,dtypes --peers=gloo --sizes=4,100KiB")
    assert finished.returncode == 0, finished.stdout
    assert [(row["collective"], row["contestant"]) for row in results["collective_ratios"] if row["size"] == 4] == [
        (call, name) for call in EXCHANGES for name in ("halay.numpy", "Gloo")
    ]
    single, half, brain = results["dtypes"][:3]
    assert (half["dtype"], brain["dtype"]) == ("float16", "bfloat16")
    assert brain["of_float32"]["repeats"][0] == brain["seconds"]["repeats"][0] / single["seconds"]["repeats"][0]


@pytest.mark.slow
@pytest.mark.skipif("REAL_HOROVOD" not in os.environ, reason="REAL_HOROVOD names no Python with real Horovod")
def test_measures_beside_real_horovod(tmp_path, isolated):
    arguments = f"--peers=none --horovod={os.environ['REAL_HOROVOD']} --sizes=4,1MiB --models=transformer"
    finished, results = bench(tmp_path, arguments, isolated)
    assert "Horovod" in names(results["allreduce"]) & names(results["training"]), finished.stdout


def test_halay_is_not_taken_for_horovod(tmp_path):
    environment = at_start_up(tmp_path, NO_FRAMEWORK)
    finished, _ = bench(tmp_path, f"--peers=none --horovod={sys.executable} --sizes=4", environment=environment)
    assert finished.returncode == 1
    assert f"Not measured: horovod: {sys.executable} lacks Horovod or PyTorch. Run: " in finished.stdout


def test_names_a_peer_that_fails_and_goes_on(tmp_path, isolated):
    pytest.importorskip("mpi4py")
    folder = install_fake_mpi(tmp_path / "mpi", HYDRA.format("0.1"), "libmpi.so.12")
    environment = at_start_up(tmp_path, NO_FRAMEWORK) | {"PATH": f"{folder}:{os.environ['PATH']}"}
    finished, results = bench(tmp_path, "--parts=allreduce --peers=mpich --sizes=4", isolated, environment)
    assert finished.returncode == 1
    assert "Failed: MPICH 0.1: its launcher exited with code 3\n    no fabric" in finished.stdout
    assert "halay.numpy" in names(results["allreduce"])


def test_names_the_peers_that_it_lacks(tmp_path):
    environment = at_start_up(tmp_path, without("torch", "tensorflow", "mpi4py"))
    finished, results = bench(tmp_path, "--parts=allreduce,tape --sizes=4", environment=environment)
    assert finished.returncode == 0
    assert "Not measured: gloo: PyTorch is not installed" in finished.stdout
    assert "Not measured: halay.tensorflow: TensorFlow is not installed" in finished.stdout
    assert "Not measured: openmpi: mpi4py is not installed" in finished.stdout
    assert "Not measured: horovod: it needs an environment of its own. Run: micromamba" in finished.stdout
    assert names(results["allreduce"]) == {"halay.numpy", "copy"}
    assert bench(tmp_path, "--sizes=4 --peers=gloo", environment=environment)[0].returncode == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("None", "wrong result"), ("1 / 0", "ZeroDivisionError"), ("time.sleep(600)", "no answer in 5 s")],
)
def test_a_contestant_that_goes_wrong_gets_no_figure_at_any_size(tmp_path, fault, cause):
    sabotage = (
        "import time, halay.numpy as hvd\n"
        "real = hvd.allreduce_\n"
        f"hvd.allreduce_ = lambda values, op: real(values, op=op) if len(values) == 1 else {fault}\n"
    )
    timeout = 5 if "sleep" in fault else 120
    environment = at_start_up(tmp_path, NO_FRAMEWORK + sabotage)
    finished, results = bench(tmp_path, f"--peers=none --sizes=4,8 --timeout={timeout}", (), environment)
    assert finished.returncode == 1
    assert cause in results["failures"]["halay.numpy"]
    assert names(results["allreduce"]) == {"copy"}


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name)
def test_nothing_outlives_an_interrupted_run(tmp_path, isolated, ending):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with subprocess.Popen(
        [*isolated, *BENCH, "--sizes=4", "--turn-seconds=600"],
        env={**os.environ, **at_start_up(tmp_path, NO_FRAMEWORK), "TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        assert any("allreduce of 4 B" in line for line in command.stderr)
        descendants = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(ending)
        assert "Traceback" not in command.stderr.read()
    assert len(descendants) >= 6
    deadline = time.monotonic() + 30
    while survivors := list(filter(is_alive, descendants)):
        assert time.monotonic() < deadline, survivors
        time.sleep(0.05)
    assert list(scratch.iterdir()) == []
    assert command.returncode == (-ending if ending == signal.SIGKILL else 128 + ending)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
