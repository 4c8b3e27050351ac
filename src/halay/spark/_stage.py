"""The Spark job that holds a task for each rank.

It is no barrier stage. Spark refuses those under dynamic allocation, and runs them again after a failure.
"""

import contextlib
import functools
import os
import re
import time

from pyspark import InheritableThread, SparkContext

from halay.spark._executor import Invitation, serve

_LOCAL = re.compile(r"local(?:\[(\d+|\*)(?:\s*,\s*\d+)?\])?")
_LOOK_SECONDS = 0.2
_LEAVING_SECONDS = 3.0
_CANCEL_SECONDS = 10.0


def active_context() -> SparkContext:
    if (context := SparkContext._active_spark_context) is None:  # getOrCreate() would make a local one.
        raise RuntimeError(
            "Could not find an active SparkContext. Create a SparkSession first, and not through Spark Connect, "
            "which has none."
        )
    return context


def runs_locally(context: SparkContext) -> bool:
    return bool(_LOCAL.fullmatch(context.master or ""))


def check_slots(context: SparkContext, size: int) -> None:
    """Only in local mode is it certain that no executor will come."""
    if threads := _LOCAL.fullmatch(context.master or ""):
        cores = _available_processors(context) if threads[1] == "*" else int(threads[1] or 1)
        cpus = float(context.getConf().get("spark.task.cpus") or 1)
        if cores < size * cpus:
            raise RuntimeError(
                f"{size} ranks need {size} Spark tasks at once, but {context.master} runs only {int(cores / cpus)}. "
                f"Lower num_proc, or use the master local[{size * cpus:g}]."
            )


def _available_processors(context: SparkContext) -> int:
    assert context._jvm is not None
    return int(context._jvm.java.lang.Runtime.getRuntime().availableProcessors())


class Stage(contextlib.AbstractContextManager["Stage"]):
    def __init__(self, context: SparkContext, size: int, invitation: Invitation) -> None:
        self._error: Exception | None = None
        self.has_all_tasks = False  # Then they end by themselves, once their connections are closed.
        self._context = context
        self._tag = f"halay-{os.urandom(8).hex()}"  # A job group would take the place of the caller's.
        self._thread = InheritableThread(target=functools.partial(self._run, size, invitation), daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def describe_error(self) -> str:
        """Without the stack of the JVM, which would bury the cause."""
        return "\n".join(line for line in str(self._error).splitlines() if line.strip() and not line.startswith("\t"))

    def __exit__(self, *exception: object) -> None:
        self._thread.join(_LEAVING_SECONDS if self.has_all_tasks else 0)
        deadline = time.monotonic() + _CANCEL_SECONDS
        while self.is_running and time.monotonic() < deadline:  # Again, as the job may not have been submitted yet.
            with contextlib.suppress(Exception):  # The context may have been stopped.
                self._context.cancelJobsWithTag(self._tag)
            self._thread.join(_LOOK_SECONDS)

    def _run(self, size: int, invitation: Invitation) -> None:
        try:
            self._context.addJobTag(self._tag)
            self._context.setJobDescription(f"horovod.spark.run with {size} ranks")
            tasks = self._context.parallelize(range(size), size)
            tasks.mapPartitionsWithIndex(functools.partial(serve, invitation)).collect()
        except Exception as error:
            self._error = error
