"""`halay run` and `horovodrun`."""

from halay._errors import notice
from halay._launch.command_line import parse
from halay._launch.environment import inherited_environment
from halay._launch.job import LaunchError
from halay._launch.launcher import launch_and_report
from halay._launch.options import make_job
from halay._version import VERSION

_HELP = """\
usage: halay run [FLAG ...] COMMAND [ARGUMENT ...]      (or: horovodrun ...)

Start COMMAND once for each rank. Everything after COMMAND belongs to it.

    horovodrun -np 2 python train.py --epochs 3

ranks:
  -np, --num-proc N         number of ranks (default: all the slots of -H)
  -H, --hosts localhost:N   hosts and their slots; only this machine so far
output:
  --output-filename DIR     also write DIR/rank.N/stdout and DIR/rank.N/stderr
  -prefix-timestamp         put the time before each line
  --verbose                 show each rank's process id, threads and exit
time limits, in seconds:
  --start-timeout S         fail if init() waits this long for another rank
  --stall-check-warning-time-seconds S    warn of a waiting collective (60)
  --stall-check-shutdown-time-seconds S   fail a waiting collective (never)
  --no-stall-check          neither warn nor fail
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
        return launch_and_report(job)
    except LaunchError as error:
        notice(str(error))
        return 2
