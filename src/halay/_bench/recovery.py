"""The time from SIGKILL of a rank to the next finished step."""

import contextlib
import json
import os
import selectors
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from halay._bench.contest import rotated
from halay._bench.figures import Figure, ratio
from halay._bench.hosts import ADDRESSES, INTERFACE, Prefix, hostname_of
from halay._bench.job import ONE_THREAD, JobFailure, end_launcher, failure_with_log
from halay._bench.rank import socket_in

HALAY, TORCHRUN = "halay", "torchrun"
_WARM_STEPS = 10


@dataclass(frozen=True)
class RecoveryResult:
    contestant: str
    hosts: int
    ranks: int
    seconds: Figure
    ratio: Figure | None  # To Halay's time.


class Step(NamedTuple):
    """What a rank says when it has finished one."""

    time: float
    recoveries: int
    rank: int
    size: int
    number: int
    digest: int
    pid: int


def measure_recovery(
    names: Sequence[str],
    hosts: Sequence[Prefix],
    ranks: int,
    repeats: int,
    timeout: float,
    on_repeat: Callable[[int], None],
) -> tuple[list[RecoveryResult], dict[str, str]]:
    """The results and the failures. Each repeat kills another rank."""
    times: dict[str, list[float]] = {name: [] for name in names}
    failures = {}
    for repeat in range(repeats):
        on_repeat(repeat)
        for name in rotated(list(times), repeat):
            try:
                with _running(name, hosts, ranks, timeout) as steps:
                    times[name].append(time_recovery(steps, repeat % ranks, _kill))
            except JobFailure as failure:
                failures[name] = str(failure)
                del times[name]
    ratios = {name: ratio(times[name], times[HALAY]) for name in times if name != HALAY and HALAY in times}
    rows = [RecoveryResult(name, len(hosts), ranks, Figure.of(times[name]), ratios.get(name)) for name in times]
    return rows, failures


def time_recovery(steps: Iterator[Step], victim: int, kill: Callable[[int], float]) -> float:
    """`kill` takes a process and returns the time. A step counts once all ranks have finished it."""
    last = next(step for step in steps if step.rank == victim and step.number >= _WARM_STEPS)
    if last.recoveries:
        raise JobFailure("it lost a rank before any was killed")
    killed_at = kill(last.pid)
    firsts: dict[int, Step] = {}
    for step in steps:
        if step.recoveries:
            firsts.setdefault(step.rank, step)
            if len(firsts) == step.size:
                break
    if len({(step.number, step.digest) for step in firsts.values()}) > 1:
        raise JobFailure("wrong result: its ranks differ after the recovery")
    if firsts[0].number < last.number:
        raise JobFailure(f"wrong result: after step {last.number} it went on with step {firsts[0].number}")
    return max(step.time for step in firsts.values()) - killed_at


def _kill(pid: int) -> float:
    now = time.monotonic()
    try:
        os.kill(pid, signal.SIGKILL)
    except ProcessLookupError:
        raise JobFailure("a rank ended early") from None
    return now


@contextlib.contextmanager
def _running(name: str, hosts: Sequence[Prefix], ranks: int, timeout: float) -> Iterator[Iterator[Step]]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="halay-bench-")))
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        with socket_in(folder) as address:
            listener.bind(address)
        listener.listen()
        connections = stack.enter_context(contextlib.ExitStack())
        environment = {**os.environ, **ONE_THREAD, "TMPDIR": str(folder)}
        if name == HALAY:
            commands = [_halay(hosts, ranks)]
            if len(hosts) > 1:
                _write_ssh(folder / "ssh", hosts)
                environment["PATH"] = f"{folder}:{os.environ.get('PATH', os.defpath)}"
        else:
            commands = _torchruns(hosts, ranks)
            environment["GLOO_SOCKET_IFNAME"] = INTERFACE if len(hosts) > 1 else "lo"
        rank = [sys.executable, "-P", "-m", "halay._bench.rank.recovery", name, str(folder)]
        launchers = []
        with (folder / "output").open("wb") as log:
            for command in commands:
                launcher = subprocess.Popen(
                    [*command, *rank],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                stack.callback(end_launcher, launcher)
                launchers.append(launcher)
        # A rank ends when its connection closes, and is then in no position to put off its launcher's SIGTERM.
        stack.callback(connections.close)
        for launcher in launchers:
            stack.callback(launcher.terminate)
        yield _steps(listener, connections, launchers, folder / "output", timeout)


def _steps(
    listener: socket.socket,
    connections: contextlib.ExitStack,
    launchers: Sequence["subprocess.Popen[bytes]"],
    log: Path,
    timeout: float,
) -> Iterator[Step]:
    deadline, has_started = time.monotonic() + timeout, False
    selector = connections.enter_context(selectors.DefaultSelector())
    selector.register(listener, selectors.EVENT_READ)
    while time.monotonic() < deadline:
        if codes := [launcher.returncode for launcher in launchers if launcher.poll() is not None]:
            raise failure_with_log(f"its launcher exited with code {codes[0]}", log)
        for key, _ in selector.select(0.25):
            if key.fileobj is listener:
                selector.register(connections.enter_context(listener.accept()[0]), selectors.EVENT_READ, bytearray())
            elif received := os.read(key.fd, 1 << 16):
                if not has_started:
                    deadline, has_started = time.monotonic() + timeout, True
                *lines, key.data[:] = (key.data + received).split(b"\n")
                yield from (Step(*json.loads(line)) for line in lines)
            else:
                selector.unregister(key.fileobj)
    awaited = "recovery" if has_started else "step"
    raise failure_with_log(f"no {awaited} in {timeout:g} s (raise --timeout if it is just slow)", log)


def _halay(hosts: Sequence[Prefix], ranks: int) -> list[str]:
    slots = ",".join(f"{hostname_of(number)}:{ranks // len(hosts)}" for number in range(len(hosts)))
    run = [sys.executable, "-m", "halay", "run", "-np", str(ranks), "--min-np", str(ranks - 1)]
    return [*run, "-H", slots] if len(hosts) > 1 else [*hosts[0], *run, "-H", f"localhost:{ranks}"]


def _write_ssh(path: Path, hosts: Sequence[Prefix]) -> None:
    """The hosts have no sshd. Halay's launcher calls this in its place, with a host and a command at the end."""
    logins = [f'{hostname_of(number)}) exec {shlex.join(host)} sh -c "$2";;' for number, host in enumerate(hosts)]
    path.write_text("\n".join(["#!/bin/sh", "shift $(($# - 2))", 'case "$1" in', *logins, "esac\n"]))
    path.chmod(0o700)


def _torchruns(hosts: Sequence[Prefix], ranks: int) -> list[list[str]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    count, address = len(hosts), ADDRESSES[0] if len(hosts) > 1 else "127.0.0.1"
    flags = f"--nnodes={count} --nproc-per-node={ranks // count} --master-addr={address} --master-port={port}"
    torchrun = [sys.executable, "-m", "torch.distributed.run", *flags.split(), "--max-restarts=3", "--no-python"]
    return [[*host, *torchrun, f"--node-rank={number}"] for number, host in enumerate(hosts)]
