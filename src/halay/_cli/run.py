"""`halay run` and `horovodrun`."""

from halay._cli.printing import print_result
from halay._errors import notice
from halay._launch.command_line import parse
from halay._launch.environment import inherited_environment
from halay._launch.job import LaunchError
from halay._launch.launcher import launch_and_report
from halay._launch.options import make_job
from halay._version import VERSION

_HELP = """\
usage: halay run [FLAG ...] COMMAND [ARGUMENT ...]      (or: horovodrun ...)

Start COMMAND once for each rank. It may use Halay, Horovod's API or
torch.distributed. Everything after COMMAND belongs to it.

ranks and hosts:
  -np N                     number of ranks (all the slots)
  -H a:2,b:2                hosts and their slots (the scheduler's, or this one)
  --hostfile FILE           the same from a file, with lines like `a slots=2`
  -p PORT, -i KEY_FILE      how to log in with SSH
  --network-interface LIST  use these interfaces (found by testing)
  --mpi                     start through mpirun, and use MPI in place of Gloo
  --dry-run                 print `rank host local_rank` and start nothing
plain scripts, which know nothing of ranks:
  --auto                    divide each batch among the ranks; same result
  --split-data              divide the loading too; each rank sees its share
  --shard                   as --auto, and spread a PyTorch model's memory
failures:
  --max-restarts N          start the job again after a rank fails (0)
  --min-np N, --max-np N    elastic: go on as workers die, leave or join
  --host-discovery-script COMMAND    elastic: prints the hosts, as HOST[:SLOTS]
  --checkpoint-dir DIR      write elastic commits here, and resume from here
output:
  --output-filename DIR     also write DIR/rank.N/stdout and DIR/rank.N/stderr
  --verbose                 show each rank's process id, threads and exit
  --profile                 end with each rank's computing and waiting
  --timeline-filename FILE  write all ranks' calls, for ui.perfetto.dev
  --check-build             show what this installation supports

example:
  horovodrun -np 2 python train.py --epochs 3

docs/commands.md, in Halay's source, has the time limits and all other flags.
"""


def main(arguments: list[str]) -> int:
    try:
        choices, command = parse(arguments)
        if "--help" in choices:
            return print_result(_HELP)
        if "--version" in choices:
            return print_result(f"{VERSION}\n")
        if "--check-build" in choices:
            from halay._cli.check_build import describe_build

            return print_result(f"{describe_build()}\n")
        notices: list[str] = []
        if "--config-file" in choices:
            from halay._launch.config_file import add_config_file

            choices, notices = add_config_file(choices)
        job, ignored = make_job(choices, command, inherited_environment())
        for text in notices + ignored:
            notice(text)
        if "--dry-run" in choices:
            return print_result("".join(f"{each.rank} {each.hostname} {each.local_rank}\n" for each in job.placements))
        return launch_and_report(job)
    except LaunchError as error:
        notice(str(error))
        return 2
