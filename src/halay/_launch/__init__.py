"""Starting, watching and ending the ranks of a job.

    command_line, config_file, function -> options -> Job -> launcher <- link -> agent -> ranks

The launcher faces the user: output, signals and the verdict. The agent owns the processes of its host,
and ends them when its link to the launcher closes.

For a job on other hosts a switchboard stands in the agent's place, and holds a link to the agent of each:

    launcher <- link -> switchboard <- ssh or srun -> guardian -> agent -> ranks

With --mpi, the one process of a local agent is mpirun.
"""


def run_command(command: list[str], size: int) -> int:
    """Run `command` on `size` ranks of this host with default options, and return the job's exit code."""
    # The agent and the ranks import this package too, and should start without these.
    from halay._launch.environment import inherited_environment
    from halay._launch.flags import choose
    from halay._launch.launcher import launch_and_report
    from halay._launch.options import make_job

    choices = {
        "--num-proc": choose("--num-proc", "size", size),
        "--hosts": choose("--hosts", "hosts", f"localhost:{size}"),  # Even inside a scheduler's allocation.
    }
    job, _ = make_job(choices, command, inherited_environment())
    return launch_and_report(job)
