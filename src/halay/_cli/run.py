"""`halay run` and `horovodrun`."""

import os
import signal
import sys

from halay._errors import notice
from halay._launch.command_line import parse
from halay._launch.environment import inherited_environment
from halay._launch.job import Job, LaunchError
from halay._launch.launcher import launch_and_report
from halay._launch.options import make_job
from halay._version import VERSION

_HELP = """\
usage: halay run [FLAG ...] COMMAND [ARGUMENT ...]      (or: horovodrun ...)

Start COMMAND once for each rank. Everything after COMMAND belongs to it.

    horovodrun -np 2 python train.py --epochs 3

Ranks get torchrun's variables too, for scripts that use torch.distributed.

ranks:
  -np, --num-proc N         number of ranks (default: all the slots)
  -H, --hosts a:2,b:2       hosts and their slots (default: the scheduler's
                            allocation, or else this machine)
  --hostfile FILE           the same from a file, with lines like `a slots=2`
  --dry-run                 print `rank host local_rank` and start nothing
  --visible-devices-env NAME    give each rank one device in this variable,
                            such as CUDA_VISIBLE_DEVICES
  --max-restarts N          start the job again after a rank fails (0)
plain scripts, which know nothing of ranks (default -np: the GPUs, or the cores):
  --auto                    divide each batch among the ranks; same result
  --split-data              divide the loading too; each rank sees its share
  --shard                   as --auto, and spread a PyTorch model's memory
hosts:
  -p, --ssh-port N          port of the SSH servers
  -i, --ssh-identity-file FILE    private key to log in with
  --network-interface NAME  use these interfaces (default: found by testing)
  --mpi                     start through mpirun, and use MPI in place of Gloo
  --mpi-args ARGS, --binding-args ARGS, --tcp    passed on to mpirun
elastic jobs, which go on when workers die, leave or join:
  --min-np N, --max-np N    the fewest and the most ranks (-np; all the slots)
  --host-discovery-script S a command that prints the hosts, as HOST[:SLOTS]
  --slots-per-host N        for the hosts that it prints without slots (1)
  --elastic-timeout S       how long to wait with too few workers (600)
  --reset-limit N           fail after this many changes (never)
  --blacklist-cooldown-range LEAST MOST    refill a failed slot after a time
  --checkpoint-dir DIR      write commits here, and resume from here
  --checkpoint-seconds S    the time between two checkpoints (60)
output:
  --output-filename DIR     also write DIR/rank.N/stdout and DIR/rank.N/stderr
  -prefix-timestamp         put the time before each line
  --verbose                 show each rank's process id, threads and exit
where the time goes:
  --profile                 end with each rank's computing and waiting
  --timeline-filename FILE  write all ranks' calls, for ui.perfetto.dev
  --timeline-mark-cycles    mark each round in that file
buckets of gradients, between hosts (Halay chooses their sizes):
  --fusion-threshold-mb N   the most that one may hold (0: no buckets)
  --autotune-log-file FILE  list the chosen buckets
time limits, in seconds:
  --start-timeout S         fail if a host or init() takes this long
  --gloo-timeout-seconds S  how long a host may be unreachable
  --stall-check-warning-time-seconds S    warn of a waiting collective (60)
  --stall-check-shutdown-time-seconds S   fail a waiting collective (never)
  --no-stall-check          neither warn nor fail
  --heartbeat-timeout-seconds S    how long a rank may be frozen (10; 0: any)
  --grace-seconds S         time to finish after Ctrl-C or SIGTERM (3)
other:
  --config-file FILE        read flags from Horovod's YAML file
  -cb, --check-build        show what this installation supports
  -v, --version             show the version

Every other flag of Horovod's launcher is recognised. One that has no effect
here gets a notice, and one that is not supported yet is refused."""


def main(arguments: list[str]) -> int:
    try:
        choices, command = parse(arguments)
        if "--help" in choices:
            print(_HELP)
            return 0
        if "--version" in choices:
            print(VERSION)
            return 0
        if "--check-build" in choices:
            from halay._cli.check_build import describe_build

            print(describe_build())
            return 0
        notices: list[str] = []
        if "--config-file" in choices:
            from halay._launch.config_file import add_config_file

            choices, notices = add_config_file(choices)
        job, ignored = make_job(choices, command, inherited_environment())
        for text in notices + ignored:
            notice(text)
        if "--dry-run" in choices:
            return _print_placements(job)
        return launch_and_report(job)
    except LaunchError as error:
        notice(str(error))
        return 2


def _print_placements(job: Job) -> int:
    try:
        print("\n".join(f"{each.rank} {each.hostname} {each.local_rank}" for each in job.placements), flush=True)
    except BrokenPipeError:  # As after `| head`. Python would try again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0
