"""`--mpi`: the job as one mpirun command, which a local agent supervises."""

import dataclasses
import json
import math
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence

from halay._config import RENDEZVOUS_VARIABLE, SECRET_VARIABLE, Placement, usable_cores
from halay._launch.environment import MPI_PLAN_VARIABLE, belongs_to_host, thread_limits
from halay._launch.job import Job, LaunchError, Route, Way
from halay._launch.ssh import batch_options, login_flags
from halay._launch.torchrun import RUN_ID_VARIABLE, Site

_VERSION_SECONDS = 20
_PROBES = 3
_LONGEST_PROBE_SECONDS = 32767  # Linux's limit for TCP_KEEPINTVL.
# Settings by which a site or a user has mpirun reach its hosts by some other means than plain SSH.
_OWN_MEANS = re.compile(r"plm|launch|bootstrap|rsh_agent", re.IGNORECASE)


def logs_in_by_ssh(job: Job) -> bool:
    """Whether mpirun will reach the hosts as we would, so that our checks of them are valid."""
    assert job.mpi is not None
    settings = [name for name in job.environment if name.startswith(("OMPI_MCA_", "PRTE_MCA_", "HYDRA_"))]
    has_own_means = any(map(_OWN_MEANS.search, [*settings, *job.mpi.arguments]))
    return job.route is not None and job.route.scheduler is None and not has_own_means


def locate_mpirun(environment: Mapping[str, str]) -> str | None:
    """A wheel's lies beside Python, which is not on the PATH unless its environment is activated."""
    path = os.pathsep.join([*os.get_exec_path(environment), os.path.dirname(sys.executable)])
    return shutil.which("mpirun", path=path) or shutil.which("mpiexec", path=path)


def find_mpirun(job: Job) -> tuple[str, str]:
    """Its path, and what it prints for --version. Its file name says little."""
    program = locate_mpirun(job.environment)
    if program is None:
        raise LaunchError("--mpi needs mpirun, which is not on the PATH. Load your site's MPI, or leave --mpi out.")
    return os.path.abspath(program), _ask_version(program, job.environment)


def with_mpirun(job: Job, program: str, version: str, sites: Sequence[Site] = ()) -> Job:
    """`sites` are in the order of the route. Without them the ranks get no variables for `torch.distributed`."""
    ours = {RENDEZVOUS_VARIABLE, SECRET_VARIABLE, *Placement().as_environment(), *[RUN_ID_VARIABLE] * (not sites)}
    environment = {name: value for name, value in job.environment.items() if name not in ours}
    environment |= thread_limits(environment, usable_cores(), max(each.local_size for each in job.placements))
    wrapper = [sys.executable, "-P", "-m", "halay._launch.mpi_rank"]
    if re.search(r"Open ?(MPI|RTE)", version):
        environment |= _mpi4py_settings("openmpi", environment)
        # A site's own means may lead to hosts that lack this Python.
        wrapper = [*wrapper, "openmpi"] if sites or job.devices else []
        environment |= _plan(job, _local_first(job, sites)) if wrapper else {}
        flags, settings = _for_open_mpi(job, environment)
        flags += [word for name in _names_to_pass(job, settings | environment) for word in ("-x", name)]
    elif "HYDRA" in version:
        environment |= _mpi4py_settings("mpich", environment) | _plan(job, sites)
        flags, settings = _for_mpich(job, environment)
        wrapper.append("mpich")
        flags += ["-genvlist", ",".join(_names_to_pass(job, settings | environment))]
    else:
        said = version.strip().partition("\n")[0]
        raise LaunchError(
            f"--mpi knows Open MPI and MPICH, but {program} says {said!r}. "
            "Start the script with it yourself, as in: mpirun -np 2 python train.py"
        )
    assert job.mpi is not None
    command = [program, "-np", str(len(job.placements)), *flags, *job.mpi.arguments, *wrapper, *job.command]
    return dataclasses.replace(job, command=command, environment=environment | settings, route=None)


def _plan(job: Job, sites: Sequence[Site]) -> dict[str, str]:
    return {MPI_PLAN_VARIABLE: json.dumps({"sites": sites, "devices": job.devices})}


def _local_first(job: Job, sites: Sequence[Site]) -> list[Site]:
    """As Open MPI numbers the ranks."""
    local = [
        site
        for site, each in zip(sites, job.route.destinations if job.route else [], strict=False)
        if each.way is Way.LOCAL
    ]
    return local + [site for site in sites if site not in local]


def _mpi4py_settings(family: str, environment: Mapping[str, str]) -> dict[str, str]:
    """A script may import mpi4py itself, whose wheel would take whichever MPI it finds first."""
    return {} if environment.keys() & {"MPI4PY_MPIABI", "MPI4PY_LIBMPI"} else {"MPI4PY_MPIABI": family}


def _for_open_mpi(job: Job, environment: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Settings go by variable, which --mpi-args can overrule. A flag given twice would be an error."""
    assert job.mpi is not None
    flags = ["-H", _host_list(job), "--allow-run-as-root", "--oversubscribe", "--tag-output"]
    if job.mpi.binding is not None:
        flags += job.mpi.binding
    else:  # Bound to one core, a rank's threads would share it.
        for flag, value in (("-bind-to", "none"), ("-map-by", "slot")):
            flags += [] if any(word.endswith(flag) for word in job.mpi.arguments) else [f"-{flag}", value]
    settings: dict[str, str] = {}
    if job.mpi.tcp:
        settings |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader,tcp"}
    if interfaces := environment.get("HOROVOD_GLOO_IFACE"):
        settings |= dict.fromkeys(("OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include"), interfaces)
    if job.route is not None:  # A daemon that loses mpirun ends its ranks. By itself it would take minutes to notice.
        seconds = _probe_seconds(job.route)
        for part, number in (("time", seconds), ("intvl", seconds), ("probes", _PROBES)):
            name = f"OMPI_MCA_oob_tcp_keepalive_{part}"
            settings[name] = environment.get(name, str(number))
    # Version 5 has another name for it.
    return flags, settings | _ssh_settings(job, "OMPI_MCA_plm_rsh_args", "PRTE_MCA_plm_ssh_args")


def _for_mpich(job: Job, environment: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    assert job.mpi is not None
    flags = ["-hosts", _host_list(job), "-prepend-pattern", "[1,%r]<stdout>:", *(job.mpi.binding or [])]
    settings: dict[str, str] = {}
    if job.mpi.tcp:
        settings |= {"FI_PROVIDER": "tcp", "UCX_TLS": "self,sm,tcp"}
    if interfaces := environment.get("HOROVOD_GLOO_IFACE"):
        settings["UCX_NET_DEVICES"] = interfaces
        if "," not in interfaces:
            settings |= {"HYDRA_IFACE": interfaces, "FI_TCP_IFACE": interfaces}
    return flags, settings | _ssh_settings(job, "HYDRA_LAUNCHER_EXTRA_ARGS")


def _host_list(job: Job) -> str:
    if job.route is None:
        return f"localhost:{len(job.placements)}"
    # The other hosts may be told to call back under this name.
    names = (os.uname().nodename if each.way is Way.LOCAL else each.name for each in job.route.destinations)
    return ",".join(f"{name}:{len(each.ranks)}" for name, each in zip(names, job.route.destinations, strict=True))


def _ssh_settings(job: Job, *variables: str) -> dict[str, str]:
    logins = {(each.user, each.port) for each in (job.route.destinations if job.route else []) if each.way is Way.SSH}
    if job.route is None or not logins:
        return {}
    if len(logins) > 1:
        raise LaunchError("mpirun takes one SSH user and port for all hosts. Set those that differ in ~/.ssh/config.")
    words = login_flags(*logins.pop(), job.route.identity)
    if any(" " in word for word in words):
        raise LaunchError(f"mpirun cannot take the space in {job.route.identity}. Name that key in ~/.ssh/config.")
    if logs_in_by_ssh(job):  # mpirun waits for the client of a host that is cut off, even once the job has failed.
        words += ["-o", f"ServerAliveInterval={_probe_seconds(job.route)}", "-o", f"ServerAliveCountMax={_PROBES}"]
        words += batch_options({})
    return {name: " ".join([*job.environment.get(name, "").split(), *words]) for name in variables if words}


def _probe_seconds(route: Route) -> int:
    return math.ceil(min(route.silence_seconds / _PROBES, _LONGEST_PROBE_SECONDS))


def _names_to_pass(job: Job, environment: Mapping[str, str]) -> list[str]:
    """Only the names, because anybody can read a command line."""
    scheduled = job.route is not None and job.route.scheduler is not None

    def is_passed(name: str) -> bool:
        if name.startswith(("OMPI_", "PRTE_", "PMI")) or "," in name:  # mpirun takes care of its own.
            return False
        if job.route and job.devices and name == job.devices.variable:  # It would hide a host's own list.
            return False
        return job.route is None or name in job.assigned or not belongs_to_host(name, scheduled=scheduled)

    return list(filter(is_passed, environment))


def _ask_version(program: str, environment: Mapping[str, str]) -> str:
    try:
        answer = subprocess.run(
            [program, "--version"],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_VERSION_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LaunchError(f"--mpi: cannot run {program}: {error}") from None
    return (answer.stdout + answer.stderr).decode(errors="replace")
