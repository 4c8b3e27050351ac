import importlib.util
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import halay
import halay.numpy as hvd
from halay._cli.check_build import describe_build
from halay._cli.main import main
from tests.launch.jobs import clean_environment, run


@pytest.mark.parametrize("script", ["horovodrun", "halay run"])
def test_the_installed_scripts(script):
    name, *subcommand = script.split()
    launcher = [str(Path(sys.executable).with_name(name)), *subcommand]
    result = run("-np", "1", "sh", "-c", "echo hi; exit 3", launcher=launcher)
    assert (result.returncode, result.stdout) == (3, b"[0]<stdout>:hi\n")


@pytest.mark.parametrize("arguments", [["--version"], ["run", "-v"]])
def test_version(arguments, capsys):
    assert main(arguments) == 0
    assert capsys.readouterr().out == f"{halay.__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage: halay"),
        (["walk"], "'walk' is not a command"),
        (["-np", "2", "python", "x.py"], "put `run` first"),
        (["x.py"], "put `run` first"),
        (["run"], "no command to run"),
        (["run", "--jsrun", "-np", "2", "x"], "--jsrun: "),
        (["run", "--config-file", "/no/such.yaml", "x"], "cannot read --config-file /no/such.yaml"),
    ],
)
def test_misuse_exits_with_2(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_a_notice_is_given_once_for_the_whole_job():
    result = run("-np", "3", "--cache-capacity", "1", "true", env=clean_environment(HOROVOD_CYCLE_TIME="1"))
    (line,) = result.stderr.decode().splitlines()
    assert line.startswith("halay: ignoring --cache-capacity, HOROVOD_CYCLE_TIME: ")
    assert result.returncode == 0


def test_check_build(capsys):
    assert main(["run", "--check-build"]) == 0
    table = capsys.readouterr().out
    for label, module in (("PyTorch", "torch"), ("Gloo", "torch"), ("MPI", "mpi4py")):
        assert f"[{'X' if importlib.util.find_spec(module) else ' '}] {label}" in table
    for row in ("[X] NumPy", "[ ] MXNet", "[ ] CCL", "[X] Shared memory"):
        assert row in table
    for label, built in (("MPI", hvd.mpi_built), ("Gloo", hvd.gloo_built), ("NCCL", hvd.nccl_built)):
        assert (f"[X] {label}" in table) == built()


def test_check_build_without_the_optional_libraries(monkeypatch):
    for name in ("torch", "mpi4py"):
        monkeypatch.setitem(sys.modules, name, None)
    assert not (hvd.mpi_built() or hvd.gloo_built() or hvd.gloo_enabled() or hvd.nccl_built() or hvd.cuda_built())
    assert all(f"[X] {label}" not in describe_build() for label in ("MPI", "Gloo", "NCCL"))


def test_check_build_says_that_pytorch_is_broken(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libtorch.so is missing')")
    result = run("--check-build", env=clean_environment(PYTHONPATH=str(tmp_path)))
    assert result.returncode == 0
    assert b"[ ] Gloo" in result.stdout and b"[ ] PyTorch" in result.stdout and b"libtorch.so" in result.stdout


def test_check_build_claims_nothing_without_the_native_core(monkeypatch):
    monkeypatch.setitem(sys.modules, "halay._native", None)
    assert "[X]" not in describe_build()
    assert "reinstall" in describe_build()


def test_launching_imports_nothing_heavy():
    code = """if True:
    import sys, halay
    assert "halay._launch" not in sys.modules
    from halay._cli.main import main
    assert main(["run", "-np", "1", "true"]) == 0
    assert not {"numpy", "torch", "yaml", "cloudpickle"} & sys.modules.keys()
    """
    result = run("-c", code, launcher=[sys.executable])
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("arguments", [["-np", "2", "--dry"], ["--no-such-flag"], ["-np", "1", "true"]])
def test_an_agent_that_started_ahead_is_used_or_ended(arguments, monkeypatch):
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1])
    main(["run", *arguments])
    (agent,) = started
    assert agent.returncode == (0 if "true" in arguments else -signal.SIGKILL)


@pytest.mark.parametrize("flag", ["--help", "-v", "--dry-run", "\N{EN DASH}dry-run"])
def test_a_question_starts_no_program(flag, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    assert main(["run", flag, "-np", "2"]) == 0
