"""Makes "halay" known to torch.distributed. Every `import torch` runs this, so it loads nothing more."""

from typing import Any

NAME = "halay"


class _Plugins(dict[str, Any]):
    """For a back end such as "cpu:gloo,cuda:gloo", torch picks the default by its first plug-in, and gets none if that
    is not named. Ours would be the first in every process, so it stays out of that list."""

    def keys(self) -> Any:
        return {name: None for name in self if name != NAME.upper()}.keys()


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        if type(getattr(dist.Backend, "_plugins", None)) is dict:
            dist.Backend._plugins = _Plugins(dist.Backend._plugins)
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, backend_options: object) -> object:
    from halay._importing import require

    require("torch", f'The "{NAME}" back end', oldest="2.7")
    from halay.torch._c10d.process_group import ProcessGroup

    return ProcessGroup(options)
