"""The process that the user started: it runs a job, restarts it if that is allowed, and gives the verdict."""

import os
from dataclasses import replace

from halay._launch.attempt import Attempt, Outcome
from halay._launch.job import Job
from halay._launch.output import Output
from halay._launch.readiness import check_command
from halay._launch.torchrun import RESTART_COUNT_VARIABLE


def launch_and_report(job: Job) -> int:
    """Run the job, say last of all why it failed, and return its exit code."""
    output = Output(job)
    restarts = 0
    while failure := (outcome := _launch_and_summarize(job, output)).failure:
        if restarts == job.max_restarts or not outcome.is_clean or not _can_be_run(job):
            if job.max_restarts and outcome.signal is None:
                why = "no restart is left" if restarts == job.max_restarts else "this failure allows no restart"
                output.say(f"the job ends with attempt {restarts + 1} of {job.max_restarts + 1}: {why}.")
            output.say(failure.text)
            return failure.code
        restarts += 1
        output.say(failure.text)
        output.announce_restart(
            f"restarting the job after a rank's failure: attempt {restarts + 1} of {job.max_restarts + 1}."
        )
        job = replace(job, environment=job.environment | {RESTART_COUNT_VARIABLE: str(restarts)})
    return 0


def _launch_and_summarize(job: Job, output: Output) -> Outcome:
    outcome = launch(job, output)
    if output.collector and (summary := output.collector.conclude(has_failed=outcome.failure is not None)):
        output.say(summary)
    return outcome


def _can_be_run(job: Job) -> bool:
    """On this machine alone, a missing script shows only as a failed rank. Other agents check before they start."""
    return job.route is not None or check_command(os.uname().nodename, job.command, job.environment) is None


def launch(job: Job, output: Output) -> Outcome:
    if job.mpi is None:
        return Attempt(job, output).run()
    from halay._launch.mpi_attempt import launch_with_mpirun  # Other jobs start sooner without it.

    return launch_with_mpirun(job, output)
