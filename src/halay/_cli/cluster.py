"""`halay cluster`."""

import argparse
import contextlib
import dataclasses
import json
import os
import signal
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from halay._cli.cluster_arguments import parse
from halay._cli.printing import print_result
from halay._cluster import access, images, kit, operations
from halay._cluster.errors import BadRequestError, ClusterError, NotFoundError
from halay._cluster.frameworks import FRAMEWORKS
from halay._cluster.model import Status
from halay._cluster.request import Request, spell_size
from halay._cluster.summary import Summary, summarize
from halay._errors import notice


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that what is half made is taken back.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        with operations.explained_os_errors():
            text = _ACTIONS[options.action](options)
    except ClusterError as error:
        notice(str(error))
        return 2 if isinstance(error, BadRequestError | NotFoundError) else 1
    return print_result(text)


def _create(options: argparse.Namespace) -> str:
    fields = {field.name: getattr(options, field.name) for field in dataclasses.fields(Request)}
    request = Request(**{name: value for name, value in fields.items() if value is not None})
    if options.dry_run:
        return operations.dry_run(request)
    return _shown(operations.create(request, notice), options)


def _list(options: argparse.Namespace) -> str:
    statuses, problems = operations.list_clusters()
    summaries = [summarize(status) for status in statuses]
    if options.json:
        return _json({"clusters": [dataclasses.asdict(each) for each in summaries], "problems": problems})
    for problem in problems + [f"{each.name}: {each.problem}" for each in summaries if each.problem]:
        notice(problem)
    if not summaries:
        return "You have no cluster. Make one with: halay cluster create NAME --nodes 2\n"
    rows = [(s.name, s.state, _count(s), FRAMEWORKS[s.framework].title, s.provider, s.image) for s in summaries]
    return _table([("NAME", "STATE", "NODES", "FRAMEWORK", "PROVIDER", "IMAGE"), *rows])


def _delete(options: argparse.Namespace) -> str:
    if not options.yes:
        if not options.force:
            operations.show(options.name)
        if not sys.stdin.isatty():
            raise BadRequestError("yes", f"Nobody can be asked whether to delete {options.name}. Add --yes.")
        question = f"Delete {options.name}, with its jobs and its home folder? Mounted storage stays. [y/N] "
        print(question, end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise ClusterError("Nothing was deleted.")
    operations.delete(options.name, notice, force=options.force)
    return f"{options.name} is deleted.\n"


def _exec(options: argparse.Namespace) -> NoReturn:
    command = [f"{kit.FOLDER}/on-all-nodes"] * options.all + options.command
    _become(access.exec_command(operations.show(options.name), command, options.node, _terminal_options()))


def _terminal_options() -> list[str]:
    """Behind a shell's `&`, the client would be stopped as soon as it touched the terminal."""
    with contextlib.suppress(OSError):
        if os.tcgetpgrp(0) != os.getpgrp():
            return ["-T", "-n"]
    return ["-t" if os.isatty(0) and os.isatty(1) else "-T"]


def _ssh(options: argparse.Namespace) -> NoReturn:
    status = operations.show(options.name)
    _become(access.ssh_command(status.cluster.spec, access.running_node(status, options.node)) + options.command)


def _logs(options: argparse.Namespace) -> str:
    if options.node:
        return operations.log(options.name, options.node)
    logs = operations.all_logs(options.name)
    return "".join(f"[{node}] {line}\n" for node, text in logs.items() for line in text.splitlines())


def _images(options: argparse.Namespace) -> str:
    if options.change == "add":
        image = images.add_image(options.name, options.location, options.provider, options.frameworks)
        return f"{image.name} is added, for {', '.join(image.frameworks) or 'no framework so far'}.\n"
    if options.change == "remove":
        images.remove_image(options.name)
        return f"{options.name} is removed from the catalogue.\n"
    found = images.list_images(options.provider, options.framework)
    if options.json:
        return _json({"images": [dataclasses.asdict(image) for image in found]})
    rows = [(image.name, image.provider, ",".join(image.frameworks) or "-", image.location) for image in found]
    if not rows:
        return "No image fits. Add one with: halay cluster images add NAME LOCATION\n"
    return _table([("NAME", "PROVIDER", "FRAMEWORKS", "LOCATION"), *rows])


def _shown(status: Status, options: argparse.Namespace) -> str:
    summary = summarize(status)
    if options.json:
        return _json(dataclasses.asdict(summary))
    facts = [
        ("Framework", FRAMEWORKS[summary.framework].title),
        ("Image", f"{summary.image} ({summary.provider})"),
        ("Each node", f"slots={summary.slots}, GPUs={summary.gpus}, /dev/shm={spell_size(summary.shm_bytes)}"),
        *(("Mount", f"{m.source} at {m.target}{', read-only' * m.read_only}") for m in summary.mounts),
        ("Log in", f"halay cluster ssh {summary.name}"),
        ("", summary.ssh_command),
        ("Train", f"halay cluster exec {summary.name} -- {summary.example_command}"),
    ]
    nodes = [(n.name, n.role, n.state, n.address or "-", n.replacements, n.note) for n in summary.nodes]
    heading = f"{summary.name} is {summary.state}. {summary.problem}".strip()
    return f"{heading}\n\n{_table([('NODE', 'ROLE', 'STATE', 'ADDRESS', 'REPLACED', ''), *nodes])}\n{_table(facts)}"


def _become(command: list[str]) -> NoReturn:
    access.require_client()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp(command[0], command)


def _count(summary: Summary) -> str:
    return f"{sum(node.state == 'Running' for node in summary.nodes)}/{summary.size}"


def _json(fields: Any) -> str:
    return json.dumps(fields, indent=2) + "\n"


def _table(rows: Iterable[Sequence[object]]) -> str:
    """A node's note may hold what a process has printed, which must not steer the terminal."""
    cells = [["".join(each if each.isprintable() else " " for each in str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in cells)


_ACTIONS = {
    "create": _create,
    "list": _list,
    "show": lambda options: _shown(operations.show(options.name), options),
    "scale": lambda options: _shown(operations.scale(options.name, options.nodes, notice), options),
    "start": lambda options: _shown(operations.start(options.name, notice), options),
    "stop": lambda options: _shown(operations.stop(options.name, notice), options),
    "delete": _delete,
    "exec": _exec,
    "ssh": _ssh,
    "logs": _logs,
    "images": _images,
}
