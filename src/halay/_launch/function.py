"""`halay.run`: call a Python function on every rank of a new job."""

import dataclasses
import pickle
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from halay._errors import list_ranks, notice
from halay._launch.attempt import Outcome
from halay._launch.environment import inherited_environment, interface_list
from halay._launch.flags import FLAGS, SWITCH, choose
from halay._launch.launcher import launch
from halay._launch.options import make_job
from halay._launch.output import Output
from halay._launch.pickled_call import pack_call

Result = TypeVar("Result")

RANK_MODULE = "halay._launch.function_rank"


def run(
    func: Callable[..., Result],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Sequence[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Result]:
    """Call `func(*args, **kwargs)` on `num_proc` new ranks, and return their results in rank order.

    The other arguments are the flags of `horovodrun`, and are ignored or refused as those are. `np` is
    an older name for `num_proc`, and `executable` is the ranks' Python. If a rank fails, the others are
    ended and `RuntimeError` is raised with that rank's traceback. An elastic job goes on, and returns the
    results of the ranks that it has at its end.
    """
    if not callable(func):
        raise TypeError(f"func must be the function to call, not {func!r}. Pass its arguments in args.")
    given = [
        ("--num-proc", "num_proc", (min_num_proc or min_np or 1) if num_proc == 1 else num_proc),
        ("--num-proc", "np", np),
        ("--min-np", "min_num_proc", min_num_proc),
        ("--min-np", "min_np", min_np),
        ("--max-np", "max_num_proc", max_num_proc),
        ("--max-np", "max_np", max_np),
        ("--slots-per-host", "slots", slots),
        ("--reset-limit", "reset_limit", reset_limit),
        ("--blacklist-cooldown-range", "cooldown_range", cooldown_range),
        ("--hosts", "hosts", hosts),
        ("--hostfile", "hostfile", hostfile),
        ("--host-discovery-script", "host_discovery_script", host_discovery_script),
        ("--start-timeout", "start_timeout", start_timeout),
        ("--ssh-port", "ssh_port", ssh_port),
        ("--ssh-identity-file", "ssh_identity_file", ssh_identity_file),
        ("--disable-cache", "disable_cache", disable_cache or None),
        ("--output-filename", "output_filename", output_filename),
        ("--verbose", "verbose", verbose or None),
        ("--gloo", "use_gloo", use_gloo or None),
        ("--mpi", "use_mpi", use_mpi or None),
        ("--mpi-args", "mpi_args", mpi_args),
        ("--network-interfaces", "network_interface", network_interface),
        (
            "--network-interfaces",
            "network_interfaces",
            None if network_interfaces is None else interface_list(network_interfaces),
        ),
    ]
    choices = {
        key: choose(key, name, True if FLAGS[key].kind is SWITCH else value)
        for key, name, value in given
        if value is not None
    }
    command = [str(executable or sys.executable), "-m", RANK_MODULE]
    job, notices = make_job(choices, command, inherited_environment())
    for text in notices:
        notice(text)
    # Modules are pickled by name, so ranks look where this process does. Another Python has its own library.
    path = sys.path if command[0] == sys.executable else sys.path[:1]
    job = dataclasses.replace(job, call=pack_call(func, args, kwargs, path))
    outcome = launch(job, Output(job))
    return results_of(outcome, outcome.workers if job.is_elastic else range(len(job.placements)))


def results_of(outcome: Outcome, ranks: Sequence[int]) -> list[Any]:
    if outcome.signal is not None:
        signal.raise_signal(outcome.signal)  # The job has ended, and now the caller gets what was sent to it.
    if outcome.failure is not None:
        raise RuntimeError(outcome.failure.text)
    if silent := [rank for rank, sender in enumerate(ranks) if not outcome.results.get(sender)]:
        raise RuntimeError(f"{list_ranks(silent)} exited with code 0 before the function returned a result.")
    return [pickle.loads(outcome.results.pop(sender)) for sender in ranks]
