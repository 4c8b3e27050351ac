"""`--mpi`: one run of a job whose only process is mpirun, and all of whose ranks speak through that."""

import shlex
import signal
from dataclasses import replace

from halay._launch.attempt import Attempt, Outcome
from halay._launch.blame import Failure, find_mpirun_dead_end, find_mpirun_failure
from halay._launch.job import Job
from halay._launch.link import MPIRUN, Frame, Kind
from halay._launch.mpi_output import MpiOutput, call_as_input
from halay._launch.mpirun import find_mpirun, logs_in_by_ssh, with_mpirun
from halay._launch.output import Output
from halay._launch.torchrun import Site, reserved_port
from halay._launch.visible_devices import HostDevices


def launch_with_mpirun(job: Job, output: Output) -> Outcome:
    if job.devices and job.route is None:  # The ranks would each find too few, as a failure of their own.
        HostDevices(job.devices, job.placements[0].hostname, {}).variables(len(job.placements))
    mpirun = find_mpirun(job)
    mpi_job = with_mpirun(job, *mpirun)  # What it refuses is refused before any login.
    if job.route and logs_in_by_ssh(job):  # mpirun may wait for ever for a bad host, and doesn't say what is wrong.
        check = replace(job, mpi=None, call=None, route=job.route._replace(only_check=True))
        if (outcome := Attempt(check, output).run()).failure:
            return outcome
        mpi_job = with_mpirun(job, *mpirun, outcome.sites)
    with reserved_port() as port:
        if job.route is None:
            mpi_job = with_mpirun(job, *mpirun, [Site(port)])
        if job.verbose:
            output.say(f"starting {shlex.join(mpi_job.command)}")
        return _MpiAttempt(mpi_job, output).run()


class _MpiAttempt(Attempt):
    def __init__(self, job: Job, output: Output) -> None:
        super().__init__(job, output)
        self._streams = {kind: MpiOutput(kind, len(job.placements)) for kind in (Kind.STDOUT, Kind.STDERR)}
        self._pieces = call_as_input(job.call or b"")

    def _send_call(self) -> None:
        """Rank 0 asks for each piece."""

    def _name(self, rank: int) -> str:
        return "mpirun"

    def _find_failure(self) -> Failure | None:
        return find_mpirun_failure(self._exits, self._stderr) or self._aborted

    def _receive(self, frame: Frame) -> None:
        stream = self._streams.get(frame.kind)
        for each in stream.feed(frame.body) if stream else [frame]:
            if each.kind is Kind.RESULT and self._job.call is None:  # Reports come as results do.
                super()._receive(each._replace(kind=Kind.TIMING))
            elif each.kind is Kind.RESULT and not each.body:
                self._agent.send(next(self._pieces, b""))
            else:
                super()._receive(each)

    def _show(self, kind: Kind, rank: int, data: bytes) -> None:
        super()._show(kind, rank, data)
        if rank == MPIRUN and self._stopped_at is None and (failure := find_mpirun_dead_end(self._stderr[rank])):
            self._stop(signal.SIGTERM, failure)
