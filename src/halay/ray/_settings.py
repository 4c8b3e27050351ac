"""What `RayExecutor.create_settings` returns, and what the ranks learn of it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from halay._launch.environment import interface_list


@dataclass
class MiniSettings:
    """The fields of SSH and `verbose` have no effect: Ray starts the workers, and shows their output."""

    nics: Collection[str] | None = None
    verbose: int = 1
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    timeout_s: float = 300
    placement_group_timeout_s: float = 100
    elastic: bool = False


def variables_for(settings: MiniSettings, extra: Mapping[str, object]) -> dict[str, str]:
    """`extra` is the user's, and overrules the settings."""
    variables = {}
    if settings.nics:
        variables["HOROVOD_GLOO_IFACE"] = interface_list(settings.nics)
    # Programs for Horovod lengthen the wait in init() with this variable.
    limits = [settings.timeout_s, float(str(extra.get("HOROVOD_GLOO_TIMEOUT_SECONDS", settings.timeout_s)))]
    variables["HOROVOD_START_TIMEOUT"] = f"{max(limits) if all(limits) else 0:g}"  # 0 is no limit.
    return variables | {name: str(value) for name, value in extra.items()}
