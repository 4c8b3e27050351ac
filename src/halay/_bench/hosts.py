"""Two hosts made of namespaces, joined by one shaped link and by nothing else."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence

INTERFACE = "link0"
ADDRESSES = ("10.0.0.1", "10.0.0.2")
# What may pass at once after a pause. It must hold the kernel's largest packet, of 64 KiB, with its headers.
_BURST = "128kb"
_QUEUE = "20ms"
_NAMESPACES = ("--net", "--uts")
_NEW_USER = ("--user", "--map-root-user")
_SAME_USER = ("--user", "--preserve-credentials")

Prefix = tuple[str, ...]


class NoHosts(Exception):
    """This machine doesn't let the benchmark make them."""


def hostname_of(number: int) -> str:
    return f"host{number + 1}.test"


@contextlib.contextmanager
def two_hosts(megabits: int) -> Iterator[list[Prefix]]:
    """For each host, what to put before a command to run it there."""
    unshare, nsenter, ip, tc, hostname = map(_find, ("unshare", "nsenter", "ip", "tc", "hostname"))
    with contextlib.ExitStack() as stack:
        user: Prefix = ()
        try:
            first = _hold(stack, [unshare, *_NAMESPACES])
        except NoHosts:
            first, user = _hold(stack, [unshare, *_NEW_USER, *_NAMESPACES]), _SAME_USER
        prefixes = [(nsenter, f"--target={first}", *user, *_NAMESPACES)]
        second = _hold(stack, [*prefixes[0], unshare, *_NAMESPACES])
        prefixes.append((nsenter, f"--target={second}", *user, *_NAMESPACES))

        _run(prefixes[0], ip, f"link add {INTERFACE} type veth peer name {INTERFACE} netns {second}")
        for number, (prefix, address) in enumerate(zip(prefixes, ADDRESSES, strict=True)):
            _run(prefix, hostname, hostname_of(number))
            _run(prefix, ip, f"address add {address}/24 dev {INTERFACE}")
            _run(prefix, ip, "link set lo up")
            _run(prefix, ip, f"link set {INTERFACE} up")
            _run(prefix, tc, f"qdisc add dev {INTERFACE} root tbf rate {megabits}mbit burst {_BURST} latency {_QUEUE}")
        yield prefixes


def _find(program: str) -> str:
    # Debian leaves the sbin folders off an ordinary user's PATH.
    found = shutil.which(program) or shutil.which(program, path=os.pathsep.join(["/usr/sbin", "/sbin"]))
    if found is None:
        raise NoHosts(f"`{program}` is not installed. Install iproute2, util-linux and hostname.")
    return found


def _hold(stack: contextlib.ExitStack, unshare: Sequence[str]) -> int:
    """Starts a process that keeps new namespaces until its input closes, as it does however this process ends."""
    pipe = subprocess.PIPE
    command = [*unshare, "sh", "-c", "echo; read line"]
    holder = stack.enter_context(
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
    )
    assert holder.stdout is not None and holder.stderr is not None
    if not holder.stdout.readline():
        said = holder.stderr.read().decode(errors="replace").strip()
        raise NoHosts(f"can't make a network namespace ({said}). Run as root, or allow user namespaces.")
    return holder.pid


def _run(prefix: Prefix, program: str, arguments: str) -> None:
    command = [*prefix, program, *arguments.split()]
    finished = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if finished.returncode:
        raise NoHosts(
            f"`{os.path.basename(program)} {arguments}` failed ({finished.stderr.strip()}). "
            "Run as root, on a kernel with the modules veth and sch_tbf."
        )
