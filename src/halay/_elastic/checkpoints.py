"""Brings one state's commits to disk, and back."""

import errno
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from halay._api.objects import allgather_object
from halay._config import THREAD_NAME, Checkpointing
from halay._elastic import checkpoint_contents, checkpoint_file, packing
from halay._elastic.checkpoint_claim import Claim
from halay._elastic.checkpoint_file import DamagedError, NewerVersionError
from halay._elastic.checkpoint_folder import Entry, Folder
from halay._elastic.packing import Packed
from halay._elastic.state import State
from halay._errors import notice
from halay._runtime import current, membership

_CALL = "resuming from --checkpoint-dir"
_AFRESH = "To start afresh, give --checkpoint-dir another folder."


class CheckpointError(RuntimeError):
    """No retry would help."""


@dataclass
class _Progress:
    """What lasts from one call of an elastic function to the next."""

    last_began: float
    written: int = 0
    is_failing: bool = False


class Checkpoints:
    def __init__(self, settings: Checkpointing, state: State) -> None:
        """Makes no collective call. It is made anew each time that the script calls its elastic function."""
        checkpoint_contents.check_exportable(state)
        self._state = state
        self._seconds = settings.seconds
        self._writer: threading.Thread | None = None
        is_new = "_checkpoint_progress" not in vars(state)
        self._progress: _Progress = _Progress(time.monotonic()) if is_new else vars(state)["_checkpoint_progress"]
        self._folder = Folder(settings.folder, state._number)
        if is_new:
            self._probe()
            vars(state)["_checkpoint_progress"] = self._progress
        self._claim = Claim(settings.folder, state._number)

    def resume(self) -> int | None:
        """Every rank calls it. Load the newest whole checkpoint into rank 0's state, and return its commit's number."""
        rank = current.require_session().placement.rank
        self._refuse_second_job(rank)
        damaged: dict[Entry, str] = {}
        for entry, (holder, host) in self._survey():
            where = f"{self._folder.path / entry.name} on {host}"
            packed, damage, refusal = self._read(entry) if rank == holder else (None, "", "")
            damage, refusal = allgather_object((damage, refusal), _CALL)[holder]
            if refusal:
                raise CheckpointError(f"The checkpoint {where} {refusal}")
            if damage:
                damaged[entry] = f"{where} {damage}"
                continue
            if holder != 0:
                packed = packing.broadcast(packed, holder, _CALL)
            if problem := allgather_object(self._load(packed) if packed and rank == 0 else None, _CALL)[0]:
                raise CheckpointError(f"The checkpoint {where} {problem}. {_AFRESH}")
            self._finish_resuming(entry, where, damaged)
            return entry.commit
        if damaged:  # They keep their names, so that the same command fails again and does not start afresh.
            raise CheckpointError(f"Every checkpoint is damaged: {'; '.join(damaged.values())}. {_AFRESH}")
        return None

    def offer(self, commit: int) -> None:
        """On rank 0, after each commit. If the interval has passed, write it in the background."""
        self._claim.keep()
        is_busy = self._writer is not None and self._writer.is_alive()
        if commit > 0 and not is_busy and time.monotonic() - self._progress.last_began >= self._seconds:
            self._start_writing(commit)

    def write(self, commit: int) -> None:
        """On any one rank, with or without a session: have the last commit on disk before returning."""
        self._finish_writing()
        if commit != self._progress.written:
            self._progress.is_failing = False  # This one may be the last, so its failure is news.
            self._start_writing(commit)
            self._finish_writing()

    def close(self) -> None:
        """It waits for a write that is under way."""
        self._finish_writing()
        self._claim.close()

    def _refuse_second_job(self, rank: int) -> None:
        member, is_free = membership.of_this_process(), True
        if rank != 0:
            self._claim.release()
        elif not (member and member.has_come_late):  # Its own job's last rank 0 may live on, on a host that is cut off.
            is_free = self._claim.take_first()
        if not allgather_object(is_free, _CALL)[0]:
            raise CheckpointError(
                f"Another job is using --checkpoint-dir {self._folder.path}. Give each job its own folder. "
                f"If that job's host has been lost, delete {self._claim.path}."
            )

    def _finish_writing(self) -> None:
        if self._writer is not None:
            self._writer.join()
            self._writer = None

    def _probe(self) -> None:
        try:
            self._folder.probe()
        except OSError as error:
            text = f"--checkpoint-dir {self._folder.path} is not writable: {error}."
            if self._state._number == 1 and not current.require_session().is_aside:
                raise CheckpointError(
                    f"{text} Name a folder that has room, and that every host can write to."
                ) from None
            notice(text)  # A job that has trained for a while is worth more than its checkpoints.

    def _start_writing(self, commit: int) -> None:
        self._progress.last_began = time.monotonic()
        arguments = (commit, checkpoint_contents.take(self._state))
        writer = threading.Thread(target=self._write, args=arguments, name=THREAD_NAME)
        writer.start()
        self._writer = writer

    def _write(self, commit: int, pack: Callable[[], Packed]) -> None:
        progress = self._progress
        try:
            self._folder.add(commit, pack())
        except Exception as error:
            if not progress.is_failing:
                notice(
                    f"cannot write commit {commit} to {self._folder.path}: {str(error).rstrip('.')}. Training goes on, "
                    "and earlier checkpoints stay."
                )
            progress.is_failing = True
        else:
            if progress.is_failing:
                notice(f"checkpoints reach {self._folder.path} again, from commit {commit}.")
            progress.written, progress.is_failing = commit, False

    def _survey(self) -> list[tuple[Entry, tuple[int, str]]]:
        """Every host's checkpoints, newest first, each with the first rank that sees it and that rank's host."""
        placement = current.require_session().placement
        try:
            entries, problem = self._folder.entries() if placement.local_rank == 0 else [], ""
        except OSError as error:
            entries, problem = [], str(error)
        found: dict[Entry, tuple[int, str]] = {}
        for rank, (host, theirs, trouble) in enumerate(allgather_object((placement.hostname, entries, problem), _CALL)):
            if trouble:
                raise CheckpointError(f"Cannot look for checkpoints on {host}: {trouble}.")
            for entry in theirs:
                found.setdefault(entry, (rank, host))
        return sorted(found.items(), reverse=True)

    def _read(self, entry: Entry) -> tuple[Packed | None, str, str]:
        """The contents, or else how the file is damaged, or else why the job must not go on without it."""
        try:
            return checkpoint_file.read(self._folder.path / entry.name), "", ""
        except DamagedError as error:
            return None, str(error), ""
        except NewerVersionError as error:
            return None, "", f"{error}. Upgrade Halay to resume. {_AFRESH}"
        except PermissionError:
            return None, "", f"belongs to a user who does not let this one read it. {_AFRESH}"
        except MemoryError:
            return None, "", "does not fit into memory. Check the limits that `ulimit -a` shows, or the container's."
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # The file may well be whole.
                return None, "", f"cannot be read ({error.strerror}). Check the limits that `ulimit -a` shows."
            return None, f"cannot be read ({error.strerror})", ""

    def _load(self, packed: Packed) -> str | None:
        try:
            problem = checkpoint_contents.put(self._state, packed)
        except Exception as error:
            return f"cannot be loaded: {type(error).__name__}: {str(error).rstrip('.')}"
        return problem and f"(there) does not fit this script's state (here): {problem}"

    def _finish_resuming(self, entry: Entry, where: str, damaged: dict[Entry, str]) -> None:
        placement = current.require_session().placement
        self._progress.written = entry.commit
        if damaged and placement.local_rank == 0:
            for bad in damaged.keys() & self._folder.entries():
                self._folder.set_aside(bad)
        if placement.rank == 0:
            for text in damaged.values():
                notice(f"the checkpoint {text}. It is skipped, and kept with .damaged added to its name.")
            notice(f"resuming from commit {entry.commit}, in {where}.")
