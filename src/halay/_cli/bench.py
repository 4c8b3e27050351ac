"""`halay bench`: its options, its output and its exit code."""

import argparse
import contextlib
import importlib
import math
import os
import shutil
import signal
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import FrameType

from halay._bench.contestants import PARTS, PEERS
from halay._bench.plan import Plan, memory_needed
from halay._bench.remote import REMOTE_PARTS, choose_hosts
from halay._bench.report import as_json, as_text
from halay._bench.results import Results
from halay._bench.run import run
from halay._bench.sizes import parse_size
from halay._bench.startup import FRAMEWORKS
from halay._bench.training import MODELS
from halay._cli.arguments import Parser, at_least
from halay._cli.printing import print_result
from halay._errors import notice
from halay._launch.job import LaunchError

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SIZES_ON_HOSTS = "4,4KiB,64KiB,1MiB,16MiB"
_SIZES = f"{_SIZES_ON_HOSTS},128MiB"
_PLOTTED_PARTS = (*REMOTE_PARTS, "tape", "fit", "torch-distributed", "hosts")
# The launcher's flag for each option that is handed on to it.
_HOST_FLAGS = {
    "ranks": "-np",
    "hosts": "-H",
    "hostfile": "--hostfile",
    "ssh_port": "-p",
    "ssh_identity_file": "-i",
    "network_interface": "--network-interface",
}


def main(arguments: list[str]) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    options.network_interface = ",".join(options.network_interface)
    flags = [
        word for key, flag in _HOST_FLAGS.items() if (value := getattr(options, key)) for word in (flag, str(value))
    ]
    try:
        ranks, hosts = choose_hosts(flags, os.environ)
    except LaunchError as error:
        parser.error(str(error))
    possible = REMOTE_PARTS if hosts else PARTS
    parts = list(possible) if "all" in options.parts else options.parts
    if local := [part for part in parts if part not in possible]:
        parser.error(
            f"the part {local[0]} runs only on this machine. Choose from {', '.join(possible)}, or give -H localhost:2"
        )
    if options.plot and not set(parts) & set(_PLOTTED_PARTS):
        parser.error(f"--plot draws none of these parts. Add one of {', '.join(_PLOTTED_PARTS)}")
    named_peers = [*(options.peers or ()), *["horovod"] * bool(options.horovod)]
    plan = Plan(
        ranks=ranks,
        parts=parts,
        peers=list(PEERS) if options.peers is None else [peer for peer in PEERS if peer in named_peers],
        sizes=options.sizes or _sizes(_SIZES_ON_HOSTS if hosts else _SIZES),
        models=options.models,
        frameworks=options.frameworks,
        repeats=options.repeats,
        turn_seconds=options.turn_seconds,
        timeout=options.timeout,
        link_sizes=options.link_sizes,
        link_megabits=options.link_mbit,
        horovod=options.horovod,
        hosts=hosts,
    )
    if not hosts and memory_needed(plan) > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        parser.error(
            f"the largest collective needs {memory_needed(plan) >> 20:,} MiB, which is more memory than there is. "
            "Choose smaller --sizes or --link-sizes, or fewer ranks"
        )
    try:
        with _signals_unwind():
            results = run(plan)
    except OSError as error:
        notice(f"the benchmark cannot go on: {error}. It needs some room in TMPDIR: check that, and `ulimit -a`.")
        return 1
    code = print_result(f"{as_text(results)}\n")  # The files are written even if nobody reads this.
    is_written = _write(options.json, "--json", partial(_write_json, results))
    is_written &= _write(options.plot, "--plot", partial(_write_plot, results))
    named_but_absent = {absence.key for absence in results.absent} & {*named_peers, *options.parts}
    return code or int(bool(results.all_failures() or named_but_absent or not results.has_figures() or not is_written))


def _write(path: Path | None, flag: str, write: Callable[[Path], bool]) -> bool:
    if path is None:
        return True
    try:
        with _draft_of(path) as draft:
            if not (is_written := write(draft)):
                notice(f"{path} is not written, because the run has nothing to compare. See what it names above.")
            elif draft != path:
                draft.replace(path.resolve())
            return is_written
    except OSError as error:
        notice(f"can't write {path}: {error.strerror}. Give {flag} another path.")
        return False


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """Where to write, so that a full disk leaves the older file whole. A device or a pipe is written in place."""
    target = path.resolve()
    if (path.exists() and not path.is_file()) or path.is_relative_to("/dev") or not os.access(target.parent, os.W_OK):
        yield path
        return
    draft = target.with_name(f".{os.getpid()}-{path.name}")
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def _write_json(results: Results, path: Path) -> bool:
    path.write_text(as_json(results))
    return True


def _write_plot(results: Results, path: Path) -> bool:
    from halay._bench.plot import write_plot

    return write_plot(results, path)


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


def make_parser() -> Parser:
    parser = Parser(
        prog="halay bench",
        usage="%(prog)s [FLAG ...]",
        description="Measure Halay beside its peers. Lists take commas.",
        example="halay bench --parts allreduce,collectives --sizes 4,1MiB --repeats 3",
    )

    def add(flag: str, metavar: str, parse: Callable[[str], object], default: str | None, text: str) -> None:
        text += " (%(default)s)" if default else ""
        group.add_argument(flag, metavar=metavar, type=parse, default=default, help=text)

    group = parser.add_argument_group("what to measure")
    add("--parts", "LIST", _some_of((*PARTS, "all")), "allreduce,training", f"{', '.join(PARTS)} or all")
    add("--peers", "LIST", _some_of((*PEERS, "none")), None, f"{', '.join(PEERS)} or none (all found)")
    add("--horovod", "PYTHON", _program, None, "the Python of an environment with real Horovod")
    add("--sizes", "LIST", _sizes, None, "bytes in a collective (from 4 to 128MiB)")
    add("--models", "LIST", _some_of(MODELS), ",".join(MODELS), "to train")
    add("--frameworks", "LIST", _some_of(FRAMEWORKS), "torch,numpy", f"for startup, of {', '.join(FRAMEWORKS)}")
    add("--link-sizes", "LIST", _sizes, "4,1MiB,64MiB", "bytes in the part hosts")
    add("--link-mbit", "N", at_least(1), "1000", "the rate of its link, in Mbit/s")
    group = parser.add_argument_group("where, as for halay run")
    group.add_argument("-np", "--num-proc", dest="ranks", metavar="N", type=at_least(2), help="ranks (2, or the slots)")
    group.add_argument("-H", "--hosts", metavar="LIST", help="hosts and their slots, as in a:2,b:2")
    group.add_argument("--hostfile", metavar="FILE", help="the same from a file")
    group.add_argument("-p", "--ssh-port", metavar="N", help="port of the SSH servers")
    group.add_argument("-i", "--ssh-identity-file", metavar="FILE", help="private key to log in with")
    group.add_argument("--network-interface", action="append", default=[], metavar="LIST", help="use these interfaces")
    group = parser.add_argument_group("for how long")
    add("--repeats", "N", at_least(1), "7", "turns for each contestant and size")
    add("--turn-seconds", "S", _seconds, "0.2", "about how long a turn is timed")
    add("--timeout", "S", _seconds, "120", "the limit for a start or a turn")
    group = parser.add_argument_group("results")
    add("--json", "FILE", _writable, None, "also write them, with every repeat")
    add("--plot", "FILE", _plottable, None, "also draw them, in a .svg or .png file")
    return parser


def _some_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        chosen = list(dict.fromkeys(word.strip().lower() for word in text.split(",")))
        if unknown := [word for word in chosen if word not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return chosen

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


def _plottable(text: str) -> Path:
    path = _writable(text)
    if path.suffix.lower() not in (".svg", ".png"):
        raise argparse.ArgumentTypeError(f"{text} must end in .svg or .png")
    try:
        importlib.import_module("halay._bench.plot")
    except ImportError as error:
        raise argparse.ArgumentTypeError(f"a plot needs matplotlib ({error}). Run: pip install matplotlib") from None
    return path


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
