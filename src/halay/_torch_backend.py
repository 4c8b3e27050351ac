"""Makes "halay" known to torch.distributed. Every `import torch` runs this, so it loads nothing more."""

from typing import Any

NAME = "halay"


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, backend_options: object) -> object:
    from halay.torch._c10d.process_group import ProcessGroup

    return ProcessGroup(options)
