"""`halay bench`: its options, its output and its exit code."""

import argparse
import contextlib
import math
import os
import shutil
import signal
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType

from halay._bench.contestants import PARTS, PEERS
from halay._bench.plan import Plan, memory_needed
from halay._bench.report import as_json, as_text
from halay._bench.run import run
from halay._bench.sizes import parse_size
from halay._bench.startup import FRAMEWORKS
from halay._bench.training import MODELS
from halay._errors import notice

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    named_peers = [*(options.peers or ()), *["horovod"] * bool(options.horovod)]
    plan = Plan(
        ranks=options.ranks,
        parts=list(PARTS) if "all" in options.parts else options.parts,
        peers=list(PEERS) if options.peers is None else [peer for peer in PEERS if peer in named_peers],
        sizes=options.sizes,
        models=options.models,
        frameworks=options.frameworks,
        repeats=options.repeats,
        turn_seconds=options.turn_seconds,
        timeout=options.timeout,
        link_sizes=options.link_sizes,
        link_megabits=options.link_mbit,
        horovod=options.horovod,
    )
    if memory_needed(plan) > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        parser.error(
            f"the largest collective needs {memory_needed(plan) >> 20:,} MiB, which is more memory than there is. "
            "Choose smaller --sizes or --link-sizes, or fewer ranks"
        )
    with _signals_unwind():
        results = run(plan)
    print(as_text(results))
    if options.json:
        try:
            options.json.write_text(as_json(results))
        except OSError as error:
            notice(f"can't write {options.json}: {error.strerror}. Give --json another path.")
            return 1
    named_but_absent = {absence.key for absence in results.absent} & {*named_peers, *options.parts}
    return int(bool(results.all_failures() or named_but_absent or not results.has_figures()))


@contextlib.contextmanager
def _signals_unwind() -> Iterator[None]:
    """Turns the first signal into an exit that cleans up, and keeps a second from cutting that short."""

    def leave(number: int, frame: FrameType | None) -> None:
        for each in previous:
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    previous = {each: signal.getsignal(each) for each in _ENDING_SIGNALS}
    for each, handler in previous.items():
        if handler != signal.SIG_IGN:  # as under nohup
            signal.signal(each, leave)
    try:
        yield
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="halay bench",
        description="Measure Halay beside Gloo, MPI, Horovod, tf.distribute and torchrun. Lists take commas.",
    )

    def add(flag: str, metavar: str, parse: Callable[[str], object], default: str | None, text: str) -> None:
        text += " (default: %(default)s)" if default else ""
        parser.add_argument(flag, metavar=metavar, type=parse, default=default, help=text)

    parser.add_argument(
        "-np",
        "--num-proc",
        dest="ranks",
        metavar="N",
        type=_at_least(2),
        default=2,
        help="ranks on a host (default: 2)",
    )
    add("--parts", "LIST", _some_of((*PARTS, "all")), "allreduce,training", f"{', '.join(PARTS)} or all")
    add("--peers", "LIST", _some_of((*PEERS, "none")), None, f"{', '.join(PEERS)} or none (default: all found)")
    add("--horovod", "PYTHON", _program, None, "the Python of an environment that has real Horovod and PyTorch")
    add("--sizes", "LIST", _sizes, "4,4KiB,64KiB,1MiB,16MiB,128MiB", "bytes in a collective")
    add("--link-sizes", "LIST", _sizes, "4,1MiB,64MiB", "bytes in an allreduce between hosts")
    add("--link-mbit", "N", _at_least(1), "1000", "the rate of the link between the hosts, in Mbit/s")
    add("--models", "LIST", _some_of(MODELS), ",".join(MODELS), "models to train")
    add("--frameworks", "LIST", _some_of(FRAMEWORKS), "torch,numpy", f"for startup, of {', '.join(FRAMEWORKS)}")
    add("--repeats", "N", _at_least(1), "7", "turns that each contestant gets at each size and model")
    add("--turn-seconds", "SECONDS", _seconds, "0.2", "about how long a turn's timed part lasts")
    add("--timeout", "SECONDS", _seconds, "120", "how long a contestant may take to start, or for a turn")
    add("--json", "FILE", _writable, None, "also write the results, with every repeat, to this file")
    return parser


def _some_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        chosen = list(dict.fromkeys(word.strip().lower() for word in text.split(",")))
        if unknown := [word for word in chosen if word not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return chosen

    return parse


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return parse


def _sizes(text: str) -> list[int]:
    try:
        return sorted({parse_size(word) for word in text.split(",")})
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _program(text: str) -> str:
    if not (path := shutil.which(os.path.expanduser(text))):
        raise argparse.ArgumentTypeError(f"{text} is not a program. Name one like /opt/horovod/bin/python")
    return os.path.abspath(path)


def _writable(text: str) -> Path:
    """Checked before the run, so that minutes of measurements aren't lost to a typing mistake."""
    path = Path(text).expanduser()
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"can't write {path}. Name a file in a folder that exists")
    return path
