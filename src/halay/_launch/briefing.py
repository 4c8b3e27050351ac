"""From a job and the launcher's surroundings to the order for its agents."""

import os

from halay._launch.environment import user_name
from halay._launch.job import Job, LaunchError
from halay._launch.order import Order


def make_order(job: Job) -> Order:
    identity = (os.urandom(4).hex(), os.uname().nodename, os.getpid())
    order = Order(job.command, job.environment, job.placements, job.grace_seconds, identity)
    if job.mpi is not None:
        return order._replace(placements=job.placements[:1], is_mpirun=True, input=None if job.call else 0)
    order = order._replace(devices=job.devices)
    if job.route is None:
        return order
    return order._replace(
        folder=working_folder(),
        umask=_umask(),
        user=user_name(),
        scheduler=job.route.scheduler,
        assigned=job.assigned,
        silence_seconds=job.route.silence_seconds,
        host_count=len(job.route.destinations),
    )


def working_folder() -> str:
    """As the user named it: a link such as /home may lead to a different place on each host."""
    try:
        folder = os.getcwd()
    except OSError:
        raise LaunchError("the current folder has been removed. Change to one that every host has.") from None
    named = os.environ.get("PWD", "")
    return named if os.path.isabs(named) and os.path.realpath(named) == folder else folder


def _umask() -> int:
    """os.umask reads it only by changing it, which the caller's other threads would see."""
    with open("/proc/self/status", "rb") as status:
        return next((int(line.split()[1], 8) for line in status if line.startswith(b"Umask:")), 0o022)
