"""`--config-file`: Horovod's YAML form of some of the flags."""

from collections.abc import Iterator

import yaml

from halay._launch.flags import FLAGS, Choice, Choices, choose
from halay._launch.job import LaunchError

_BY_PLACE = {flag.config: flag for flag in FLAGS.values() if flag.config}


def add_config_file(choices: Choices) -> tuple[Choices, list[str]]:
    """The choices with those of their config file beneath them, and notices about the file."""
    path = choices["--config-file"].value
    from_file: Choices = {}
    notices = []
    for place, value in _settings(_load(path)):
        spelling = f"{place} in {path}"
        if place in _BY_PLACE:
            key = _BY_PLACE[place].key
            from_file[key] = choose(key, spelling, value)
        elif place != "controller":
            notices.append(f"ignoring {spelling}: there is no such setting.")
        elif (key := f"--{value}".lower()) not in ("--gloo", "--mpi"):
            raise LaunchError(f"{spelling} takes gloo or mpi, not {value!r}.")
        elif not choices.keys() & {"--gloo", "--mpi"}:
            from_file[key] = Choice(spelling, True)
    return from_file | choices, notices


def _load(path: str) -> dict[object, object]:
    try:
        with open(path, "rb") as file:
            content = yaml.safe_load(file)
    except OSError as error:
        raise LaunchError(f"cannot read --config-file {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise LaunchError(f"--config-file {path} is not valid YAML: {error}") from None
    if not isinstance(content, dict | None):
        raise LaunchError(f"--config-file {path} must hold sections of settings, such as `stall_check:`.")
    return content or {}


def _settings(content: dict[object, object]) -> Iterator[tuple[str, object]]:
    for section, body in content.items():
        if isinstance(body, dict):
            yield from ((f"{section}.{name}", value) for name, value in body.items() if value is not None)
        elif body is not None:
            yield str(section), body
