import pytest

from tests.auto.effects.jobs import assert_as_plain, auto, tree

pytestmark = pytest.mark.slow

SAVES = """
import h5py, safetensors.torch, torch

for step_number in range(2):
    weights = {"w": torch.full((3,), float(step_number))}
    see(os.path.exists(f"{folder}/best.pt"))
    os.makedirs(folder, exist_ok=True)
    torch.save(weights, f"{folder}/best.pt")
    safetensors.torch.save_file(weights, f"{folder}/best.safetensors")
    see(torch.load(f"{folder}/best.pt"), safetensors.torch.load_file(f"{folder}/best.safetensors"))
    with open(f"{folder}/opened.pt", "wb") as file:
        torch.save(weights, file)
    see(torch.load(f"{folder}/opened.pt"))
    with h5py.File(f"{folder}/history.h5", "a") as file:
        see(list(file))
        file[str(step_number)] = [step_number]
    with h5py.File(f"{folder}/history.h5") as file:
        see({name: file[name][0] for name in file})
attempt(torch.save, weights, "missing/best.pt")
attempt(h5py.File, f"{folder}/history.h5", "x")

class Double(torch.nn.Module):
    def forward(self, x):
        return 2 * x

with lockstep.apart():
    modules = torch.jit.script(Double()), torch.jit.trace(Double(), torch.ones(1))
for module in modules:
    torch.jit.save(module, f"{folder}/module.pt")
    see(torch.jit.load(f"{folder}/module.pt").original_name)
    os.remove(f"{folder}/module.pt")

for turn in range(2):
    if turn == rank:  # As by the clock.
        torch.save(turn, f"{folder}/clock-{turn}.pt")
        assert torch.load(f"{folder}/clock-{turn}.pt") == turn
    step()
"""


@pytest.mark.parametrize("late", [0, 1])
def test_writers_in_other_languages(tmp_path, late):
    assert_as_plain(tmp_path, 'folder = "run"' + SAVES, late=late)


def test_they_find_a_folder_that_is_named_by_the_clock(tmp_path):
    _, folder = auto(tmp_path, 'folder = f"run-{time.time()}"' + SAVES)
    (run,) = folder.iterdir()
    assert sorted(tree(run)) == ["best.pt", "best.safetensors", "clock-0.pt", "history.h5", "opened.pt"]


def test_a_pretrained_model_is_fetched_once_and_saved_once(tmp_path, server):
    config = "transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, n_positions=4)"
    code = f'import transformers\ntransformers.GPT2Model({config}).save_pretrained("model")'
    _, source = auto(tmp_path, code, 0)
    for file in (source / "model").iterdir():
        server.files[f"/team/model/resolve/main/{file.name}"] = file.read_bytes()
    code = """
    import transformers
    model = transformers.AutoModel.from_pretrained("team/model")
    model.save_pretrained(folder := f"tuned-{os.getpid()}")
    see(transformers.AutoModel.from_pretrained(folder).wte.weight.equal(model.wte.weight))
    """
    lines, folder = auto(tmp_path, code, variables=server.variables | {"HF_HOME": str(tmp_path / "cache")})
    assert lines == ["True"]
    assert server.counts["GET /team/model/resolve/main/model.safetensors"] == 1
    (tuned,) = folder.iterdir()
    assert tree(tuned).keys() == tree(source / "model").keys()


def test_trackers_start_one_run(tmp_path):
    """Imitations, which write where no patch of Python's files reaches."""
    (package := tmp_path / "site-packages" / "tensorboardX").mkdir(parents=True)
    (package / "event_file_writer.py").write_text(
        "import os, posix\n"
        "class EventFileWriter:\n"
        "    def __init__(self, logdir):\n"
        "        os.makedirs(logdir, exist_ok=True)\n"
        "        self._file, self._queue = posix.open(f'{logdir}/{os.getpid()}.log', os.O_CREAT | os.O_WRONLY), b''\n"
        "    def add_event(self, event):\n"
        "        self._queue += event\n"
        "    def flush(self):\n"
        "        os.write(self._file, self._queue)\n"
    )
    (package.parent / "wandb.py").write_text(
        "import os\ndef init(mode):\n    if mode != 'disabled':\n        os.mkdir(f'wandb-{os.getpid()}')\n"
    )
    code = f"""
    sys.path.append({str(package.parent)!r})
    import wandb
    from tensorboardX.event_file_writer import EventFileWriter

    wandb.init(mode="offline")
    writer = EventFileWriter(f"runs/{{time.time()}}")
    writer.add_event(b"loss")
    writer.flush()
    see([open(name).read() for name in glob.glob("runs/*/*")])
    """
    lines, folder = auto(tmp_path, code, variables={"LATE_RANK": "0"})
    assert lines == ["['loss']"]
    assert len(list(folder.glob("wandb-*"))) == 1
