"""The command line of `halay cluster`."""

import argparse
from typing import Any

from halay._cli.arguments import Parser
from halay._cluster.frameworks import FRAMEWORKS
from halay._cluster.provider import PROVIDERS
from halay._cluster.request import DEFAULT_TARGET, Request

_EXAMPLES = {
    "create": "halay cluster create demo --nodes 2 --mount .",
    "list": "halay cluster list --json",
    "show": "halay cluster show demo",
    "scale": "halay cluster scale demo --nodes 4",
    "exec": "halay cluster exec demo -- horovodrun --hostfile /etc/mpi/hostfile python train.py",
    "ssh": "halay cluster ssh demo --node 1",
    "logs": "halay cluster logs demo",
    "stop": "halay cluster stop demo",
    "start": "halay cluster start demo",
    "delete": "halay cluster delete demo",
    "images": "halay cluster images --framework horovod",
}
_FRAMEWORKS = ", ".join(FRAMEWORKS)
_PROVIDERS = " or ".join(PROVIDERS)


def parse(arguments: list[str]) -> argparse.Namespace:
    has_command = arguments[:1] in (["exec"], ["ssh"]) and "--" in arguments
    end = arguments.index("--") if has_command else len(arguments)
    options, unknown = make_parser().parse_known_args(arguments[:end])
    options.command = arguments[end + 1 :]
    if options.action == "exec" and (unknown or not options.command):
        options.refuse("put the command after --")
    if unknown:
        options.refuse(f"unrecognized arguments: {' '.join(unknown)}")
    return options


def make_parser() -> Parser:
    parser = Parser(
        prog="halay cluster",
        description="Make clusters, on this machine or on Kubernetes, and run commands in them.",
        example="\n".join(_EXAMPLES[action] for action in ("create", "exec", "delete")),
    )
    actions = parser.add_subparsers(dest="action", title="actions", metavar="ACTION", required=True)

    def add(action: str, summary: str, *, named: bool = True, lists: bool = False, **more: Any) -> Parser:
        description = f"{summary[0].upper()}{summary[1:]}."
        own = actions.add_parser(action, help=summary, description=description, example=_EXAMPLES[action], **more)
        own.set_defaults(refuse=own.error)
        if named:
            own.add_argument("name", metavar="NAME")
        if lists:
            own.add_argument("--json", action="store_true", help="print one JSON object")
        return own

    _add_request(add("create", "make a cluster, and wait until it runs", lists=True, usage="%(prog)s NAME [FLAG ...]"))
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
    return parser


def _add_request(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--nodes", type=int, metavar="N", help=f"with the launcher ({Request.nodes})")
    add("--framework", type=str.lower, metavar="NAME", help=f"{_FRAMEWORKS} ({Request.framework})")
    add("--provider", metavar="NAME", help=f"{_PROVIDERS} ({Request.provider})")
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
    changes = parser.add_subparsers(dest="change", title="changes", metavar="CHANGE")
    add = changes.add_parser("add", help="add an image", example="halay cluster images add mine ~/venvs/torch")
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
    remove = changes.add_parser("remove", help="remove one", example="halay cluster images remove mine")
    remove.add_argument("name", metavar="NAME")
