"""`halay console`."""

import argparse
import errno
import importlib.util
import ipaddress
import os
import re
import signal
import socket

from halay._cli.arguments import Parser
from halay._cli.printing import print_result
from halay._cluster.errors import ClusterError
from halay._cluster.operations import explained_os_errors
from halay._console.credentials import load_token
from halay._errors import notice

_DEFAULT_PORT = 8780


def main(arguments: list[str]) -> int:
    options = make_parser().parse_args(arguments)
    try:
        for package in ("fastapi", "uvicorn"):
            if importlib.util.find_spec(package) is None:
                raise ClusterError(f'The console needs {package}. Run `pip install ".[cluster]"` in Halay\'s checkout.')
        with explained_os_errors():
            token = load_token()
        listener = _listen(options.host, options.port)
    except ClusterError as error:
        notice(str(error))
        return 1
    from halay._console.server import serve

    address, port = ipaddress.ip_address(listener.getsockname()[0]), listener.getsockname()[1]
    name = socket.gethostname() if address.is_unspecified else options.host
    if not address.is_loopback:
        notice(
            "other machines can reach this console, over plain HTTP: whoever can read the traffic gets the token, and "
            f"with it a shell as you. It is safer to leave out --host, and use `ssh -L {port}:127.0.0.1:{port}`."
        )
    url = f"http://{f'[{name}]' if ':' in name else name}:{port}/#token={token}"
    if code := print_result(f"Halay's console is at\n\n    {url}\n\nCtrl-C ends it. Clusters and their jobs go on.\n"):
        listener.close()
        return code
    try:
        serve(listener, token, [name, *options.allow_host])
    except KeyboardInterrupt:
        # Python would wait for the threads of a listing, which may be stuck on a provider that doesn't answer.
        os._exit(128 + signal.SIGINT)
    return 0


def make_parser() -> Parser:
    parser = Parser(
        prog="halay console",
        description="Serve a web page and an HTTP API for your clusters and their jobs.",
        example="halay console --port 9000",
    )
    add = parser.add_argument
    add("--host", type=_name, default="127.0.0.1", metavar="ADDRESS", help="to listen on (%(default)s)")
    add("--port", type=_port, default=_DEFAULT_PORT, metavar="N", help="0 for any free one (%(default)s)")
    add(
        "--allow-host",
        type=_name,
        action="append",
        default=[],
        metavar="NAME",
        help="a further name under which browsers reach the console, such as a proxy's",
    )
    return parser


def _name(text: str) -> str:
    if not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*|[0-9a-fA-F.]*(:[0-9a-fA-F.]*){2,7}", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is no host name or IP address. Give it with no scheme or port.")
    return text


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is no number from 0 to 65535.")
    return int(text)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ClusterError(f"Port {port} is taken, perhaps by another console. Choose one with --port.") from None
        why = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        fix = "a --port from 1024 up" if error.errno == errno.EACCES else "--host an address of this machine"
        raise ClusterError(f"Cannot listen on {host}, port {port}: {why}. Give {fix}.") from None
    # Connections inherit it. Without it, each answer's body waits 40 ms for the acknowledgement of its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
