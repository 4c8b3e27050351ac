"""What the commands that use argparse share."""

import argparse
import functools
import textwrap
from collections.abc import Callable
from typing import Any

from halay._cli.printing import print_result


class Parser(argparse.ArgumentParser):
    """Its help ends with an example. It takes no abbreviation, which a flag of a later release could break."""

    def __init__(self, *, example: str, **settings: Any) -> None:
        super().__init__(
            epilog=f"example:\n{textwrap.indent(example, '  ')}",
            formatter_class=functools.partial(argparse.RawDescriptionHelpFormatter, max_help_position=28),
            allow_abbrev=False,
            **settings,
        )

    def print_help(self, file: object = None) -> None:
        if code := print_result(self.format_help()):
            self.exit(code)


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return parse
