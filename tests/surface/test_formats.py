"""Files as the first release wrote them. Never write them again: a new format gets a new fixture."""

import dataclasses
import importlib
import json
import operator
import pickle
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import pytest

from halay._bench.results import Results
from halay._launch.command_line import parse
from halay._launch.config_file import add_config_file
from halay._launch.flags import FLAGS
from tests.keras.flavours import hvd, keras, on, tf
from tests.pool import ROOT
from tests.surface import pages

FIXTURES = Path(__file__).with_name("fixtures")


def test_every_format_has_its_fixture():
    kept = {ROOT / "tests" / row[-1].strip("`") for row in pages.rows(pages.section("api.md", "Stored formats"))}
    assert all(path.exists() for path in kept) and set(FIXTURES.iterdir()) <= kept


@on("tensorflow")
def test_a_saved_model_runs_its_collectives():
    """Saved by one rank alone. `named` has the asynchronous op."""
    mine = [hvd.rank() + 1.0, 4.0]  # Using `hvd` imports the binding, which registers the ops.
    model = tf.saved_model.load(str(FIXTURES / "saved_model"))
    assert {name: value.numpy().tolist() for name, value in model.collectives(mine).items()} == {
        "average": [1.5, 4],
        "scaled_sum": [18, 48],
        "named": [2, 4],
        "gathered": [1, 4, 2, 4],
        "broadcast": [1, 4],
        "share": [[3], [8]][hvd.rank()],
        "exchanged": [[1, 2], [4, 4]][hvd.rank()],
        "rank": hvd.rank(),
        "size": 2,
    }


@on("tensorflow")
def test_a_saved_model_of_a_later_format_is_refused(tmp_path):
    graph = shutil.copytree(FIXTURES / "saved_model", tmp_path / str(hvd.rank())) / "saved_model.pb"
    graph.write_bytes(graph.read_bytes().replace(b'[1, "', b'[2, "'))
    with pytest.raises(tf.errors.OpError, match="format 2.*Upgrade Halay"):
        tf.saved_model.load(str(graph.parent)).collectives([1.0, 2.0])


@on("tensorflow")
def test_a_keras_model_trains_on():
    """Saved after three steps of Adam: SyncBatchNormalization(momentum=0.5), then a Dense layer."""
    model = hvd.load_model(FIXTURES / "model.keras")
    assert type(model.optimizer).__name__ == "Adam" and int(model.optimizer.iterations) == 3
    before = keras.ops.convert_to_numpy(model.layers[0].moving_mean)
    np.testing.assert_allclose(before, [0.875, 0.875])
    model.train_on_batch(np.full((2, 2), 4.0 * hvd.rank()), np.zeros((2, 1)))
    np.testing.assert_allclose(model.layers[0].moving_mean, (before + 2) / 2)
    kernels = hvd.allgather(model.layers[1].kernel[None])
    np.testing.assert_array_equal(kernels[0], kernels[1])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("shard", [False, True])
def test_pytorchs_state_dicts(shard):
    """Saved by two ranks, after a sharded step of Adam with a gradient of ones, and a batch of three samples each."""
    import torch

    import halay.torch as hvd

    saved = torch.load(FIXTURES / "state_dicts.pt", weights_only=True)
    weights = torch.nn.Parameter(torch.zeros(4, 3))
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam([weights]), shard=shard)
    optimizer.load_state_dict(saved["optimizer"])
    (-weights).sum().backward()
    optimizer.step()
    alone = torch.nn.Parameter(torch.zeros(4, 3))
    plain = torch.optim.Adam([alone], lr=0.5)
    for gradient in (1.0, -1.0):
        alone.data.zero_()
        alone.grad = torch.full((4, 3), gradient)
        plain.step()
    torch.testing.assert_close(weights, alone)

    layer = hvd.SyncBatchNorm(2)
    layer.load_state_dict(saved["layer"])
    torch.testing.assert_close(layer.running_mean, torch.full((2,), 0.05))

    sampler = hvd.elastic.ElasticSampler(range(12), seed=7)
    sampler.load_state_dict(saved["sampler"])
    assert (sampler.epoch, sampler.remaining_indices) == (2, saved["remaining"])


def test_pickles_find_compressors_and_collectives():
    saved = pickle.loads((FIXTURES / "names.pickle").read_bytes())
    assert {name.partition(".")[0] for name in saved} == {"numpy", "torch", "tensorflow", "jax"}
    for name, value in saved.items():
        binding, _, rest = name.partition(".")
        assert value == operator.attrgetter(rest)(importlib.import_module(f"halay.{binding}"))


def test_a_config_file_with_every_key():
    choices, notices = add_config_file(parse(["--config-file", str(FIXTURES / "config.yaml")])[0])
    assert notices == []
    assert choices.keys() == {key for key, flag in FLAGS.items() if flag.config} | {"--gloo", "--config-file"}
    assert [choices[key].value for key in ("--max-restarts", "--stall-check", "--log-level")] == [2, False, "INFO"]


def keys_of(kind):
    """The JSON of a dataclass, with one object in place of each list or mapping of them."""
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return {field.name: keys_of(hints[field.name]) for field in dataclasses.fields(kind)}
    return next(filter(None, map(keys_of, typing.get_args(kind))), {})


def paths_in(keys):
    return {path for name, inner in keys.items() for path in (name, *(f"{name}.{rest}" for rest in paths_in(inner)))}


def test_the_benchmarks_results_keep_their_keys():
    assert set((FIXTURES / "bench-keys.txt").read_text().split()) <= paths_in(keys_of(Results))


@pytest.mark.slow
def test_the_benchmarks_results_have_a_version(tmp_path):
    line = f"bench --parts allreduce --peers none --sizes 4 --repeats 1 --turn-seconds 0.01 --json {tmp_path}/b.json"
    subprocess.run([sys.executable, "-m", "halay", *line.split()], check=True)
    assert json.loads((tmp_path / "b.json").read_text()).keys() == {"format", *keys_of(Results)}
    assert json.loads((tmp_path / "b.json").read_text())["format"] == 1
