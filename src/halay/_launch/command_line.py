"""Reading horovodrun's command line.

argparse looks at every word before it finds where the command begins, so it can reject a script's own
`--log` as ambiguous. This parser accepts the same spellings, and stops at the first word that is no flag.
"""

import re

from halay._launch.flags import FLAGS, SWITCH, Choices, Flag, choose
from halay._launch.job import LaunchError

_BY_NAME = {name: flag for flag in FLAGS.values() for name in f"{flag.names} {flag.off}".split()}
# Word processors and blogs turn one or two hyphens into a dash.
_DASHES = "\N{EN DASH}\N{EM DASH}"


def parse(arguments: list[str]) -> tuple[Choices, list[str]]:
    """The flags by their keys, and the command."""
    choices: Choices = {}
    words = list(arguments)
    while words and words[0].startswith(("-", *_DASHES)):
        word = words.pop(0)
        if word == "--":
            break
        name, attached = _identify(word)
        flag = _BY_NAME[name]
        value = _take_value(flag, name, attached, words)
        if flag.key == "--network-interfaces" and flag.key in choices:  # The one flag of Horovod's that adds up.
            value = f"{choices[flag.key].value},{value}"
        choices[flag.key] = choose(flag.key, name, value)
    return choices, words


def _identify(word: str) -> tuple[str, list[str]]:
    """The full name of the flag in `word`, and the value that is attached to it, if any."""
    name, *attached = word.split("=", 1)
    if name[0] in _DASHES or name == "--np":
        bare = name.lstrip("-" + _DASHES)
        name = f"-{bare}" if f"-{bare}" in _BY_NAME else f"--{bare}"
    if name in _BY_NAME:
        return name, attached
    completions = [full for full in _BY_NAME if full.startswith(name)]
    if len({(_BY_NAME[full].key, full in _BY_NAME[full].off.split()) for full in completions}) == 1:
        return completions[0], attached
    if completions and name.strip("-"):
        raise LaunchError(f"{name} could be any of {', '.join(completions)}. Write it out.")
    if joined := re.fullmatch(r"(-np(?=\d)|-p(?=\d)|-H|-i)(.+)", word):
        return joined[1], [joined[2]]
    if name.replace("_", "-") in ("--nproc-per-node", "--nnodes", "--node-rank"):
        raise LaunchError(f"{name} is a flag of torchrun. Start the job once, with -np 4 or -H node1:4,node2:4.")
    import difflib  # Only a mistake pays for it.

    guesses = difflib.get_close_matches(name, _BY_NAME, 1, 0.75)
    advice = f"Did you mean {guesses[0]}?" if guesses else "A script's own flags go after the script's name."
    raise LaunchError(f"{name} is not a flag of the launcher. {advice}")


def _take_value(flag: Flag, name: str, values: list[str], words: list[str]) -> object:
    if flag.kind is SWITCH:
        if values:
            raise LaunchError(f"{name} takes no value.")
        return name not in flag.off.split()
    while len(values) < flag.kind.arity:
        if not words or words[0] in _BY_NAME:
            raise LaunchError(f"{name} takes {flag.kind.expected}.")
        values.append(words.pop(0))
    return values[0] if flag.kind.arity == 1 else values
