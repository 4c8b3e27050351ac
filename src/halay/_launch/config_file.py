"""`--config-file`: Horovod's YAML form of some of the flags."""

import os
from collections.abc import Iterator
from typing import Any

import yaml

from halay._launch.flags import FLAGS, Choice, Choices, choose
from halay._launch.job import LaunchError

_BY_PLACE = {flag.config: flag for flag in FLAGS.values() if flag.config}
_MOST_BYTES = 64 * 1024


class _Loader(yaml.SafeLoader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        """A few lines of aliases of aliases could stand for billions of values."""
        is_alias = self.check_event(yaml.AliasEvent)
        if isinstance(node := super().compose_node(parent, index), yaml.CollectionNode) and is_alias:
            raise yaml.YAMLError("an alias may stand only for a single value. Write the section or list out.")
        return node


def add_config_file(choices: Choices) -> tuple[Choices, list[str]]:
    """The choices with those of their config file beneath them, and notices about the file."""
    path = choices["--config-file"].value
    from_file: Choices = {}
    notices = []
    for place, value in _settings(_load(path)):
        spelling = f"{place} in {path}"
        if (place in _BY_PLACE or place == "controller") and not _is_one_value(value):
            raise LaunchError(f"{spelling} takes a single value, as a flag does. Put text in quotes.")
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
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise LaunchError(f"cannot read --config-file {path}: {error.strerror}.") from None
    if len(data) > _MOST_BYTES:
        raise LaunchError(f"--config-file {path} is larger than {_MOST_BYTES >> 10} KiB. Check the path.")
    try:
        content = yaml.load(data, _Loader)
    except RecursionError:
        raise LaunchError(f"--config-file {path} is nested too deeply. It needs only sections of settings.") from None
    except Exception as error:  # For a value such as 2020-13-45 or `!!int x`, PyYAML lets the conversion's error out.
        raise LaunchError(f"--config-file {path} is not valid YAML: {str(error)[:500]}") from None
    if not isinstance(content, dict | None):
        raise LaunchError(f"--config-file {path} must hold sections of settings, such as `stall_check:`.")
    return content or {}


def _is_one_value(value: object) -> bool:
    return not isinstance(value, list | dict | set | bytes) and "\0" not in str(value)


def _settings(content: dict[object, object]) -> Iterator[tuple[str, object]]:
    for section, body in content.items():
        if isinstance(body, dict):
            yield from ((f"{section}.{name}", value) for name, value in body.items() if value is not None)
        elif body is not None:
            yield str(section), body
