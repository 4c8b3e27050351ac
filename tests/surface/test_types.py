"""What a type checker tells a user."""

import re
import subprocess
import sys

import pytest

from tests.pool import ROOT
from tests.surface import pages

# A line that ignores an error must have it, or strict mypy reports the comment.
SCRIPT = """
from typing import Any, assert_type

import numpy as np
import torch

import horovod
import horovod.keras as hvd_keras
import horovod.tensorflow as hvd_tf
import horovod.torch as hvd

x = torch.zeros(2)
assert_type(hvd.allreduce(x, op=hvd.mpi_ops.Sum, compression=hvd.Compression.fp16), torch.Tensor)
assert_type(hvd.synchronize(hvd.grouped_allgather_async([x])), list[torch.Tensor])
assert_type(hvd.DistributedOptimizer(torch.optim.SGD([x])), torch.optim.SGD)
assert_type(hvd.broadcast_object("text"), str)
assert_type(horovod.run(hvd.rank), list[int])
assert_type(hvd.elastic.run(lambda state: 1.0)(hvd.elastic.TorchState(epoch=0)), float)
hvd_keras.allreduce(np.ones(1), compression=hvd_keras.Compression.bf16)

hvd.allreduce("text")  # type: ignore[arg-type]
hvd.broadcast(x)  # type: ignore[call-arg]
hvd_tf.join(0)  # type: ignore[call-arg]
hvd_tf.no_such_name  # type: ignore[attr-defined]
horovod.no_such_name  # type: ignore[attr-defined]
"""


@pytest.mark.slow
def test_every_name_has_its_type(tmp_path):
    api = pages.python_api()
    names = {module: borrowed for module, (_, borrowed) in pages.horovod_modules().items()}
    names |= {module: pages.names_in(entries) | names.get(module, set()) for module, entries in api.items()}
    lines = [*SCRIPT.splitlines(), *(f"import {module}" for module in names)]
    asked = {}
    for module, members in names.items():
        for name in sorted(members):
            lines.append(f"reveal_type({module}.{name})")
            asked[len(lines)] = f"{module}.{name}"
    (tmp_path / "script.py").write_text("\n".join(lines))
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--strict",
        "--config-file=",
        "--cache-dir",
        ROOT / ".mypy_cache/user",
        "script.py",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert [line for line in result.stdout.splitlines() if "Revealed" not in line][:-1] == [], result.stderr
    revealed = re.findall(r'^script.py:(\d+): note: Revealed type is "(.*)"', result.stdout, re.MULTILINE)
    assert len(revealed) == len(asked)
    assert [asked[int(line)] for line, kind in revealed if re.fullmatch(r"Any|(builtins\.)?object", kind)] == []
