"""The command line of `halay cluster`."""

import argparse
from typing import Any

from halay._cluster.frameworks import FRAMEWORKS
from halay._cluster.provider import PROVIDERS
from halay._cluster.request import DEFAULT_TARGET, Request

_EXAMPLE = """\
example:
  halay cluster create demo --nodes 2 --mount .
  halay cluster exec demo -- horovodrun -np 2 --hostfile /etc/mpi/hostfile python train.py
  halay cluster delete demo"""
_FRAMEWORKS = ", ".join(FRAMEWORKS)
_PROVIDERS = " or ".join(PROVIDERS)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="halay cluster",
        description="Make clusters of nodes, on this machine or on Kubernetes, and run commands in them.",
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    def add(
        action: str, summary: str, *, named: bool = True, lists: bool = False, **more: Any
    ) -> argparse.ArgumentParser:
        own = actions.add_parser(action, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", **more)
        if named:
            own.add_argument("name", metavar="NAME")
        if lists:
            own.add_argument("--json", action="store_true", help="print one JSON object")
        return own

    _add_request(add("create", "make a cluster, and wait until it runs", lists=True))
    add("list", "list your clusters", named=False, lists=True)
    add("show", "show a cluster and its nodes", lists=True)
    scale = add("scale", "add or remove workers", lists=True)
    scale.add_argument("--nodes", type=int, required=True, metavar="N", help="the new number, with the launcher")
    usage = "halay cluster exec NAME [--node N | --all] -- COMMAND [ARGUMENT ...]"
    run = add("exec", "run a command on the launcher node", usage=usage)
    where = run.add_mutually_exclusive_group()
    where.add_argument("--all", action="store_true", help="on every node")
    for own in (where, add("ssh", "open a shell on the launcher node")):
        own.add_argument("--node", default="", metavar="N", help="on this node, by its number or name")
    logs = add("logs", "print what the nodes have said as they started and ended")
    logs.add_argument("--node", default="", metavar="N", help="only this node")
    add("stop", "stop all nodes, and keep the cluster", lists=True)
    add("start", "start a stopped cluster, as after a reboot", lists=True)
    delete = add("delete", "delete a cluster, but not its mounted storage")
    delete.add_argument("-y", "--yes", action="store_true", help="do not ask")
    delete.add_argument("--force", action="store_true", help="forget it even if its nodes cannot be removed")
    _add_catalogue(add("images", "list the catalogue of images, or change it", named=False, lists=True))

    has_command = arguments[:1] in (["exec"], ["ssh"]) and "--" in arguments
    end = arguments.index("--") if has_command else len(arguments)
    options, unknown = parser.parse_known_args(arguments[:end])
    options.command = arguments[end + 1 :]
    if options.action == "exec" and (unknown or not options.command):
        run.error("put the command after --")
    if unknown:
        actions.choices[options.action].error(f"unrecognized arguments: {' '.join(unknown)}")
    return options


def _add_request(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--nodes", type=int, metavar="N", help=f"with the launcher ({Request.nodes})")
    add("--framework", type=str.lower, help=f"{_FRAMEWORKS} ({Request.framework})")
    add("--provider", help=f"{_PROVIDERS} ({Request.provider})")
    add("--image", help="a name from `halay cluster images`, or a location (one that has the framework)")
    add("--dry-run", action="store_true", help="print the manifests or commands, and make nothing")
    add = parser.add_argument_group("each node").add_argument
    add("--gpus", type=int, metavar="N", help=f"its GPUs ({Request.gpus})")
    add("--slots", type=int, metavar="N", help="its ranks (one for each GPU, or 1)")
    add("--shm-size", metavar="SIZE", help=f"its /dev/shm ({Request.shm_size})")
    add(
        "--mount",
        dest="mounts",
        action="append",
        metavar="SOURCE[:TARGET][:ro]",
        help=f"a folder or a volume claim, at {DEFAULT_TARGET} by default. Commands start in the first",
    )
    add("--env", dest="variables", action="append", metavar="NAME=VALUE", help="a variable")
    add = parser.add_argument_group("kubernetes").add_argument
    add("--context", help="of your kubeconfig (its current one)")
    add("--namespace", help="(that of the context)")


def _add_catalogue(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--framework", type=str.lower, default="", help=f"only those that have it: {_FRAMEWORKS}")
    parser.add_argument("--provider", default="", help=f"only those for it: {_PROVIDERS}")
    changes = parser.add_subparsers(dest="change", metavar="CHANGE")
    add = changes.add_parser("add", help="add an image")
    add.add_argument("name", metavar="NAME")
    add.add_argument("location", metavar="LOCATION", help="a Python environment, a root folder, or a container image")
    add.add_argument("--provider", default="local", help=f"{_PROVIDERS} (local)")
    add.add_argument(
        "--framework",
        dest="frameworks",
        type=str.lower,
        action="append",
        default=[],
        help="one that it has (local: those found; kubernetes: all)",
    )
    changes.add_parser("remove", help="remove one from the catalogue").add_argument("name", metavar="NAME")
