"""Starting, watching and ending the ranks of a job.

    command_line, config_file, function -> options -> Job -> launcher <- link -> agent -> ranks

The launcher faces the user: output, signals and the verdict. The agent owns the processes of its host, and ends them
when its link to the launcher closes. For a job on other hosts a switchboard stands in the agent's place:

    launcher <- link -> switchboard <- ssh or srun -> guardian -> agent -> ranks

What is asked for
    flags, command_line, config_file    horovodrun's flags, and their two spellings
    function, pickled_call              `halay.run`, and the call as it travels
    options, plain, job                 from those choices to a `Job`; `plain` is for --auto
    routing, hosts                      which hosts, how each is reached, and where the ranks go
    hostfile, schedulers, node_list     host lists from files, from an allocation, and in Slurm's short form

In the launcher
    launcher, attempt                   restarts; one run of the job, with its signals
    briefing, order                     what the agents are told
    agent_process, local_agent          starting and holding its one agent or switchboard
    output, output_files, lines         the ranks' output, its files, and how it is merged
    collector                           the timeline and --profile
    blame                               which rank a failure is put down to
    mpi_attempt, mpirun, mpi_output     --mpi: the agent's one process is mpirun, whose output is taken apart
    queueing                            the wait for room on Ray or Spark

In the switchboard
    switchboard, multiplexer            its loop over the connections
    coordinator, scouting, inquiry      when the job starts and ends; the hosts' addresses; `halay status`
    dialer, connection, client          calling the hosts; the link to one; the process that carries it
    ways, ssh, srun, login              the commands that lead to a shell, and from there to an agent
    keyboard                            standard input for a rank 0 on another host

In an agent
    guardian, agent                     a parent that outlives it; its loop and its decisions
    readiness, starter, children        checks before the start; starting a rank; signalling the ranks
    relay, warden, ending               their pipes; their heartbeats; the times of an ending
    environment, torchrun               their variables, and those of torch.distributed
    visible_devices                     one device for each

In a rank
    function_rank, mpi_rank             the programs that `halay.run` and --mpi start

In several of these
    link, channel, heartbeat            the frames; writing them without blocking; telling a cut link from a quiet one
    processes                           Linux's means of keeping hold of processes

The packages `elastic` and `tasks` have their own switchboard and agent, for elastic jobs and for Spark.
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
