"""What --shard cannot do ends in an error that names the cause."""

import sys

import pytest

from tests.auto.shard.jobs import command, run

pytestmark = pytest.mark.slow


def test_each_error_names_its_cause():
    errors = dict(line.split(": ", 1) for line in run(command("refused"), 2).stdout.splitlines())
    expected = {
        "thread": "cannot be read in a thread",
        "worker": "cannot be read in a child process",
        "script": "torch.jit.script needs the whole model",
        "trace": "torch.jit.trace needs the whole model",
        "export": "torch.export.export needs the whole model",
        "share": "no memory that could be shared",
        "address": "handed to compiled code",
        "resize": "resize_() cannot change its memory",
        "numpy": "read-only",
        "sparse": "cannot spread a sparse gradient",
        "parting": "but rank 1 has reached the max of spread tensor #1",
        "exit": "cannot be read after the script's last line",
    }
    assert errors.keys() == expected.keys()
    for name, text in expected.items():
        assert text in errors[name]


def test_ranks_with_different_batches_stop():
    code = "import os, torch; torch.nn.Linear(130, 130)(torch.randn(4, 130) * os.getpid() % 1); print('went on')"
    result = run([sys.executable, "-c", code], 2, check=False)
    assert result.returncode and not result.stdout
    assert "rank 1 has another batch" in result.stderr and "each rank holds a part of the model" in result.stderr


def test_jax_may_be_imported_but_not_used():
    pytest.importorskip("jax")
    result = run([sys.executable, "-c", "import jax; print('imported'); print(jax.numpy.ones(3) + 1)"], 2, check=False)
    assert result.returncode and result.stdout == "imported\n"
    assert "--shard spreads only PyTorch models, but this script computes with JAX" in result.stderr
