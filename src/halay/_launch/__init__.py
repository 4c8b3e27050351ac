"""Starting, watching and ending the ranks of a job.

    command_line, config_file, function -> options -> Job -> launcher <- link -> agent -> ranks

The launcher faces the user: output, signals and the verdict. The agent owns the processes of its host,
and ends them when its link to the launcher closes.
"""


def run_command(command: list[str], size: int) -> int:
    """Run `command` on `size` ranks of this host with default options, and return the job's exit code."""
    # The agent and the ranks import this package too, and should start without these.
    from halay._launch.environment import inherited_environment
    from halay._launch.flags import choose
    from halay._launch.launcher import launch_and_report
    from halay._launch.options import make_job

    job, _ = make_job({"--num-proc": choose("--num-proc", "size", size)}, command, inherited_environment())
    return launch_and_report(job)
