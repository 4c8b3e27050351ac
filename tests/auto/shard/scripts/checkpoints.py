"""Ways to save a model, and to load it."""

import io
import os
import pickle

import torch
from common import WIDE, batches, case, folder, main, mlp, note_shares, train
from safetensors.torch import load, load_file, save, save_file


def started():
    model = mlp()
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-4)
    train(model, optimizer, batches(5))
    return model, optimizer


@case
def resuming():
    model, optimizer = started()
    path, data = folder / f"resume-{os.getpid()}.ckpt", torch.randn(WIDE, WIDE)
    torch.save({"step": 1, "model": model.state_dict(), "optimizer": optimizer.state_dict(), "data": data}, path)
    saved = torch.load(path, map_location="cpu")
    torch.save({}, path)  # What was loaded must not depend on the file.
    assert type(saved["data"]) is torch.Tensor
    assert type(saved["model"]["0.weight"]) is type(model[0].weight.data)
    assert saved["model"]["0.weight"].data_ptr() == saved["model"]["2.weight"].data_ptr()
    model, optimizer = started()
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return train(model, optimizer), model.state_dict(), optimizer.state_dict(), saved


@case
def files_and_buffers():
    model, optimizer = started()
    with open(folder / "open.ckpt", "wb") as file:
        torch.save(model.state_dict(), file)
    torch.save(optimizer.state_dict(), buffer := io.BytesIO())
    torch.save(model.state_dict(), folder / "old.ckpt", _use_new_zipfile_serialization=False)
    model, optimizer = started()
    with open(folder / "open.ckpt", "rb") as file:
        model.load_state_dict(torch.load(file), assign=True)
    model(torch.randn(4, WIDE))
    optimizer.load_state_dict(torch.load(io.BytesIO(buffer.getvalue())))
    note_shares(model, optimizer)
    return (
        model.state_dict(),
        optimizer.state_dict(),
        torch.load(folder / "old.ckpt"),
        pickle.loads(pickle.dumps(model))[0].weight,
    )


@case
def whole_module():
    torch.save(started()[0], folder / "module.ckpt")
    model = torch.load(folder / "module.ckpt", weights_only=False)
    assert model[0].weight is model[2].weight
    return train(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)), dict(model.named_parameters())


@case
def safetensors():
    model = mlp()
    tensors = model.state_dict() | {"count": torch.tensor(3), "half": model[0].weight.detach().bfloat16()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    other = mlp()
    other.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    note_shares(other)
    return other.state_dict(), load_file(folder / "model.safetensors"), load(save(tensors))


@case
def failed_saves():
    model, _ = started()
    failures = []
    for write in (torch.save, save_file):
        try:
            write({"weight": model[0].weight.detach()}, folder / "missing" / "model")
        except Exception:
            failures.append(write.__name__)
    return failures, model.state_dict()


if __name__ == "__main__":
    main()
